"""A workload: the user's description, checked, with its canonical program and keys."""

from __future__ import annotations

import keyword
import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from tensor_ir import limits
from tensor_ir.canonical import Labels, canonicalize, describe, describe_family, digest
from tensor_ir.errors import WorkloadError, shown
from tensor_ir.expression import reads
from tensor_ir.fields import choice, flag, listed, record, whole_number
from tensor_ir.gathers import gathers_in, require_inputs_as_tables
from tensor_ir.graph import build_graph
from tensor_ir.language.admission import admit_stages
from tensor_ir.language.indices import Shapes
from tensor_ir.language.parser import Listing, parse_program
from tensor_ir.language.source import STORED, TYPED
from tensor_ir.ops import OPS, build_op
from tensor_ir.program import Numerics, Program, Stage
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES, Tensor

# The fields that a description may have in either form.
_SHARED_FIELDS = ("name", "dtype", "constants", "outputs", "numerics")


@dataclass(frozen=True, eq=False)
class Workload:
    """A workload is a computation at fixed shapes and dtypes. Make one with `Workload.parse`.

    Two that differ only in names, spacing or the order of declarations have the same `key`.
    """

    name: str
    inputs: tuple[Tensor, ...]  # the caller's names, in the caller's order
    outputs: tuple[Tensor, ...]
    lines: tuple[str, ...]  # the program's text, with the caller's names
    program: Program = field(repr=False)  # canonical
    labels: Labels = field(repr=False)  # the caller's names for the canonical ones

    @staticmethod
    def parse(description: object) -> Workload:
        """Checks a description in either form, a named op or a program."""
        if isinstance(description, Workload):
            return description
        fields = _in_one_form(description)
        if "op" in fields:
            return Workload._from_op(fields)
        record("a workload", fields, ["program"], ["inputs", *_SHARED_FIELDS])
        return Workload._checked(fields, partial(parse_program, fields["program"], most=TYPED))

    @staticmethod
    def from_stages(stages: Sequence[Stage], fields: Mapping[str, Any]) -> Workload:
        """Makes a workload of stages that operators have built, under the same rules as `parse`.

        `fields` are those of a description in program form, without the `program` itself.
        """
        return Workload._checked(fields, partial(admit_stages, stages))

    @staticmethod
    def _from_op(fields: Mapping[str, Any]) -> Workload:
        """Builds a named op. A shared field that is given replaces the op's own."""
        shared = {key: value for key, value in fields.items() if key in _SHARED_FIELDS}
        parameters = {k: v for k, v in fields.items() if k != "op" and k not in shared}
        built = build_op(fields["op"], parameters)
        defaults = {"name": fields["op"], "inputs": built.inputs, "constants": built.constants}
        given = {key: value for key, value in shared.items() if value is not None}
        return Workload.from_stages(built.stages, defaults | given)

    @staticmethod
    def _checked(fields: Mapping[str, Any], listing_for: Callable[[Shapes], Listing]) -> Workload:
        """Checks the fields, and the program that `listing_for` gives for the inputs' shapes."""
        dtype = _dtype(fields.get("dtype") or "float32")
        inputs = _inputs(fields.get("inputs", {}), dtype, fields.get("constants") or [])
        lines, stages = listing_for({tensor.name: tensor.shape for tensor in inputs})
        read = {
            element.tensor
            for stage in stages
            for element in reads(stage.body)
            if element.tensor != stage.name
        }
        if unread := [tensor.name for tensor in inputs if tensor.name not in read]:
            raise WorkloadError(f"input {unread[0]} is never read; use it or remove it")
        chosen = fields.get("outputs")
        if chosen is None:
            chosen = [stage.name for stage in stages if stage.name not in read]
        outputs = _outputs(chosen, stages, dtype)
        program = Program(inputs, tuple(stages), outputs, _numerics(fields.get("numerics") or {}))
        for tensor in (*outputs, *(Tensor(s.name, s.shape, program.dtype) for s in stages)):
            _check_size(tensor)
        if any(gathers_in(program)):
            require_inputs_as_tables(program)
            build_graph(program)  # this finds the dtypes, and refuses an index that is no integer
        name = _name(fields.get("name") or outputs[-1].name)
        return Workload(name, inputs, outputs, lines, *canonicalize(program))

    @staticmethod
    def from_definition(name: str, definition: Mapping[str, Any]) -> Workload:
        """Reads back what `describe` wrote. The names are then the canonical ones."""
        inputs = definition["inputs"]
        fields = {
            "name": name,
            "inputs": {key: {"shape": shape, "dtype": dtype} for key, shape, dtype, _ in inputs},
            "constants": [key for key, *_, is_constant in inputs if is_constant],
            "outputs": dict(definition["outputs"]),
            "numerics": definition["numerics"],
        }  # fmt: skip
        return Workload._checked(fields, partial(parse_program, definition["program"], most=STORED))

    @cached_property
    def key(self) -> str:
        """Gives the digest of the canonical program, under which results are stored."""
        return digest(describe(self.program))

    @cached_property
    def family_key(self) -> str:
        """Gives a key that is the same for this computation at every size."""
        return digest(describe_family(self.program))

    def to_json(self) -> dict[str, Any]:
        """Gives the workload in program form, with the caller's names. `parse` reads it back."""
        return {
            "name": self.name,
            "program": list(self.lines),
            "inputs": {t.name: {"shape": list(t.shape), "dtype": t.dtype} for t in self.inputs},
            "constants": [tensor.name for tensor in self.inputs if tensor.constant],
            "outputs": {tensor.name: tensor.dtype for tensor in self.outputs},
            "numerics": asdict(self.program.numerics),
        }


def _in_one_form(description: object) -> Mapping[str, Any]:
    """Gives the description back if it is an object with either an op or a program."""
    if not isinstance(description, Mapping):
        raise WorkloadError(
            f"a workload is an object with an op or a program, not {shown(description)}"
        )
    if ("op" in description) == ("program" in description):
        raise WorkloadError(
            f"a workload has either an op ({', '.join(OPS)}) or a program with its inputs"
        )
    return description


def _name(name: object) -> str:
    if not isinstance(name, str) or len(name) > limits.NAME_CHARACTERS or not name.isprintable():
        raise WorkloadError(
            f"name must be one line of at most {limits.NAME_CHARACTERS} characters, with no control "
            f"or invisible ones, not {shown(name)}"
        )
    return name


def _dtype(value: object) -> str:
    """Gives a dtype's name, from the name itself or from a NumPy dtype or scalar type."""
    name = getattr(value, "__name__", None) or getattr(value, "name", value)
    return choice("dtype", name, DTYPE_BYTES)


def _inputs(declared: object, dtype: str, constants: object) -> tuple[Tensor, ...]:
    """Checks the fields `inputs` and `constants`. `dtype` is for an input that states none."""
    if not isinstance(declared, Mapping):
        raise WorkloadError(f"inputs must map each name to a shape, not {shown(declared)}")
    if len(declared) > limits.INPUTS:
        raise WorkloadError(f"there are {len(declared)} inputs; the limit is {limits.INPUTS}")
    tensors = [_input(name, value, dtype) for name, value in declared.items()]
    names = [constants] if isinstance(constants, str) else listed("constants", constants)
    fixed = {choice("constant", name, declared) for name in names}
    return tuple(replace(tensor, constant=tensor.name in fixed) for tensor in tensors)


def _input(name: object, value: object, dtype: str) -> Tensor:
    """Checks one input, whose `value` is a shape or an object with a shape and a dtype."""
    if not (
        isinstance(name, str)
        and name.isidentifier()
        and unicodedata.is_normalized("NFKC", name)  # as Python's parser spells it
        and not keyword.iskeyword(name)
    ):
        raise WorkloadError(f"input name {shown(name)} must be an identifier, like X or bias")
    if name == "out":
        raise WorkloadError("an input cannot be called out, which is a kernel's output argument")
    if isinstance(value, Mapping):
        fields = record(f"input {name}", value, ["shape"], ["dtype"])
        value, dtype = fields["shape"], _dtype(fields.get("dtype") or dtype)
    sizes = listed(f"the shape of {name}", value)
    if len(sizes) > limits.RANK:
        raise WorkloadError(f"{name} has rank {len(sizes)}; the limit is {limits.RANK}")
    tensor = Tensor(name, tuple(whole_number(f"each size of {name}", n) for n in sizes), dtype)
    _check_size(tensor)
    return tensor


def _outputs(chosen: object, stages: list[Stage], dtype: str) -> tuple[Tensor, ...]:
    """Checks the field `outputs`, which lists stages or maps each to its dtype."""
    shapes = {stage.name: stage.shape for stage in stages}
    if isinstance(chosen, Mapping):
        pairs = list(chosen.items())
    else:
        pairs = [(name, dtype) for name in listed("outputs", chosen)]
    names = [choice("output", name, shapes) for name, _ in pairs]
    if not names or len(set(names)) < len(names):
        raise WorkloadError("outputs must list at least one stage, and each only once")
    return tuple(Tensor(name, shapes[name], _dtype(kind)) for name, kind in pairs)


def _numerics(value: object) -> Numerics:
    fields = record("numerics", value, [], ["tf32", "rewrites"])
    return Numerics(**{key: flag(f"numerics.{key}", item) for key, item in fields.items()})


def _check_size(tensor: Tensor) -> None:
    if tensor.size_bytes > limits.TENSOR_BYTES:
        raise WorkloadError(
            f"{tensor.name} with shape {list(tensor.shape)} takes about "
            f"2**{math.log2(tensor.size_bytes):.1f} bytes; the limit is 2**40 (1 TiB)"
        )
