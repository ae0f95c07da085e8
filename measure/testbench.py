"""The check that every CPU candidate must pass."""

from collections.abc import Callable
from functools import partial

from measure.cases import NUMPY_OFFSET, Guarded, WrongAnswerError, draw_cases
from measure.timing import seconds_for
from tensor_ir.program import Program
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.loader import Array, Caller, Executable


class Testbench:
    """A testbench holds a program's test cases, and runs compiled candidates on them."""

    __test__ = False  # not for pytest to collect

    def __init__(self, program: Program, seed: int = 0) -> None:
        self._program = program
        self._outputs = [Guarded(tensor.size_bytes, NUMPY_OFFSET) for tensor in program.outputs]
        self._cases = draw_cases(program, seed)

    @property
    def inputs(self) -> dict[str, Array]:
        """The inputs of the last case, on which candidates are timed."""
        return self._cases[-1].inputs

    def check(self, binary: Binary) -> tuple[Callable[[], object], float]:
        """Runs a candidate on every case, and raises WrongAnswerError if it fails one.

        It gives a call that runs the last case again, and the time that its first, cold call took.
        """
        program, executable = self._program, Executable(self._program, binary)
        free = tuple(tensor for tensor in program.inputs if not tensor.constant)
        outputs = [g.as_tensor(t) for g, t in zip(self._outputs, program.outputs, strict=True)]
        for case in self._cases:
            constants = {t.name: case.inputs[t.name] for t in program.inputs if t.constant}
            caller, scratch = Caller(executable, constants, free), Guarded(binary.scratch_bytes, 0)
            arguments = [*(case.inputs[tensor.name] for tensor in free), *outputs]
            call = partial(caller.call, caller.new_frame(scratch.bytes), *arguments)
            for output in self._outputs:
                output.poison()
            cold_s = seconds_for(call)
            if problem := case.problem(program, self._outputs, scratch.is_intact()):
                raise WrongAnswerError(problem)
        return call, cold_s
