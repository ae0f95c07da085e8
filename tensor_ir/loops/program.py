"""A loop nest as a program: a function's normal form, with the shapes and dtypes of its arguments."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tensor_ir.errors import WorkloadError
from tensor_ir.loops.dependences import Dependence, dependences_of
from tensor_ir.loops.reader import read_body
from tensor_ir.loops.source import with_numbered_names
from tensor_ir.loops.statements import Body, NotAffineError
from tensor_ir.program import Program
from tilewright_runtime.caching import cached_property
from tilewright_runtime.cpu.functions import FunctionSignature
from tilewright_runtime.tensors import Tensor


@dataclass(frozen=True)
class LoopNest(Program):
    """A loop nest is a program with no stages.

    Its `inputs` are the arguments that it only reads. Its `outputs` are those that it writes, and then its
    results. An argument that is a scalar has the shape ().
    """

    source: str = ""
    arguments: tuple[Tensor, ...] = ()  # in the function's order
    fixed: tuple[
        tuple[str, int], ...
    ] = ()  # the other arguments, whose values the code is made for
    # A folder with the caller's own arguments, on which candidates are then checked and timed.
    samples: str = field(default="", compare=False)

    @staticmethod
    def read(
        function: ast.FunctionDef, arguments: Sequence[Tensor], fixed: Mapping[str, int]
    ) -> LoopNest:
        """Analyses a normal form, or raises NotAffineError with a line of that very tree."""
        body = read_body(function, arguments, fixed)
        results = [body.arrays[name] for name in dict.fromkeys(body.results.arrays)]
        names = {tensor.name for tensor in arguments}
        outputs = [tensor for tensor in arguments if tensor.name in body.written]
        inputs = tuple(tensor for tensor in arguments if tensor not in outputs)
        outputs += [Tensor(a.name, a.shape, a.dtype) for a in results if a.name not in names]
        if not outputs:
            raise NotAffineError(
                "with these shapes, it neither writes an array nor returns a value"
            )
        nest = LoopNest(
            inputs,
            (),
            tuple(outputs),
            source=ast.unparse(function),
            arguments=tuple(arguments),
            fixed=tuple(fixed.items()),
        )
        vars(nest)["body"] = body
        return nest

    def with_samples(self, folder: str) -> LoopNest:
        nest = replace(self, samples=folder)
        vars(nest).update({k: v for k, v in vars(self).items() if k != "samples"})
        return nest

    @cached_property
    def function(self) -> ast.FunctionDef:
        function = ast.parse(self.source).body[0]
        assert isinstance(function, ast.FunctionDef)
        return function

    @cached_property
    def parameters(self) -> list[str]:
        return [argument.arg for argument in self.function.args.args]

    @cached_property
    def body(self) -> Body:
        return read_body(self.function, self.arguments, dict(self.fixed))

    @property
    def signature(self) -> FunctionSignature:
        """What a call needs to know, as plain data."""
        results = self.body.results
        return FunctionSignature(
            tuple(self.parameters),
            self.fixed,
            self.inputs,
            self.outputs,
            results.arrays,
            results.is_tuple,
        )

    def dependences(self, is_exact: bool = False) -> tuple[Dependence, ...]:
        """Gives the dependences. For an exact schedule, those of a reduction are like any other."""
        return self._exact_dependences if is_exact else self._dependences

    @cached_property
    def _dependences(self) -> tuple[Dependence, ...]:
        with self.body.solver.bounded(WorkloadError):
            return dependences_of(self.body)

    @cached_property
    def _exact_dependences(self) -> tuple[Dependence, ...]:
        return tuple(
            replace(d, is_reduction=False) if d.is_reduction else d for d in self._dependences
        )

    def described(self) -> dict[str, Any]:
        """Gives the nest as JSON with numbered names. Keys are digests of this, so it must never change."""
        numbered = {name: f"v{number}" for number, name in enumerate(self.parameters)}
        return {
            "loops": ast.unparse(with_numbered_names(self.function)).splitlines(),
            "inputs": [[numbered[t.name], list(t.shape), t.dtype, False] for t in self.arguments],
            "fixed": {numbered[name]: value for name, value in self.fixed},
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the fields alone. A child process that gets the same nest again reuses its analysis."""
        return _unpickled, tuple(getattr(self, own.name) for own in fields(self))


@functools.lru_cache(maxsize=4)
def _unpickled(*values: Any) -> LoopNest:
    return LoopNest(*values)
