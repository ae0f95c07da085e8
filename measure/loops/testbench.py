"""The check that every candidate of a loop nest must pass."""

import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from codegen.loops.numba_kernels import numba_kernel
from measure.building import LoopBinary
from measure.cases import NUMPY_OFFSET, STRAY_WRITE, Guarded, WrongAnswerError, WrongOutputError
from measure.loops.agreement import TOLERANCES, Expected
from measure.loops.samples import samples_of
from measure.timing import Resetting, seconds_for
from tensor_ir.loops.program import LoopNest
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.functions import CompiledFunction


class LoopTestbench:
    """A testbench holds a nest's arguments and what Numba makes of them, and runs candidates on copies."""

    def __init__(self, nest: LoopNest) -> None:
        self._nest, self._samples = nest, samples_of(nest)
        self._guarded = [Guarded(tensor.size_bytes, NUMPY_OFFSET) for tensor in nest.outputs]
        self._outputs = {
            t.name: g.as_tensor(t) for t, g in zip(nest.outputs, self._guarded, strict=True)
        }
        self._new = [array for name, array in self._outputs.items() if name not in self._samples]
        given = {name: a if a.ndim else a[()] for name, a in self._samples.items()} | self._outputs
        self._arguments = [(given | dict(nest.fixed))[name] for name in nest.parameters]
        dtypes = {array.dtype for array in nest.body.arrays.values()}
        self._tolerance = TOLERANCES["float32" if "float32" in dtypes else "float64"]
        self._scratch = Guarded(0, 0)
        self._reference = self._numba_call("serial")
        self._reference_s = seconds_for(self._reference)
        self._expected = {name: Expected(array.copy()) for name, array in self._outputs.items()}

    def check(self, binary: Binary) -> tuple[Callable[[], object], float]:
        """Runs a candidate, and raises WrongAnswerError if it differs from the reference.

        It gives a call that runs it again from the same arguments, and the time that the first took.
        """
        assert isinstance(binary, LoopBinary)
        if binary.numba == "serial":
            return self._reference, self._reference_s
        call = self._numba_call(binary.numba) if binary.numba else self._own_call(binary)
        cold_s = seconds_for(call)
        if not all(guarded.is_intact() for guarded in (*self._guarded, self._scratch)):
            raise WrongAnswerError(STRAY_WRITE)
        for name, expected in self._expected.items():
            if problem := expected.mismatch(
                self._outputs[name], 0 if binary.is_exact else self._tolerance
            ):
                raise WrongOutputError(f"in {self._nest.body.arrays[name].label}, {problem}")
        return call, cold_s

    def _reset(self) -> None:
        for name, array in self._outputs.items():
            np.copyto(array, self._samples.get(name, 0), casting="unsafe")

    def _own_call(self, binary: Binary) -> Resetting:
        if binary.scratch_bytes > len(self._scratch.bytes):
            self._scratch = Guarded(binary.scratch_bytes, 0)
        function = CompiledFunction(self._nest.signature, binary)
        return Resetting(
            function.native_call(self._arguments, self._new, self._scratch.bytes), self._reset
        )

    def _numba_call(self, kind: str) -> Resetting:
        kernel: Any = numba_kernel(self._nest.source, kind, clears_arrays=True)
        with warnings.catch_warnings(action="ignore"):  # such as that no loop is parallel
            kernel.compile(tuple(map(numba.typeof, self._arguments)))
        results = self._nest.body.results

        def call() -> None:
            returned = kernel(*self._arguments)
            for name, value in zip(
                results.arrays, returned if results.is_tuple else [returned], strict=False
            ):
                if name not in self._samples:
                    self._outputs[name][...] = value

        return Resetting(call, self._reset)
