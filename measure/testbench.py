"""The check that every CPU candidate must pass."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from measure.cases import NUMPY_OFFSET, Case, Guarded, WrongAnswerError, draw_cases
from measure.points import at_point, usual_points
from measure.timing import seconds_for
from tensor_ir.program import Program
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.loader import Array, Caller, Executable
from tilewright_runtime.sizes import Point


class Instance(NamedTuple):
    """An instance is a program at one point of its ranges, with its cases and space for its outputs."""

    point: Point
    program: Program
    cases: list[Case]
    outputs: list[Guarded]

    @staticmethod
    def of(program: Program, point: Point, seed: int = 0) -> "Instance":
        fixed = program.at(point)
        outputs = [Guarded(tensor.size_bytes, NUMPY_OFFSET) for tensor in fixed.outputs]
        return Instance(point, fixed, draw_cases(fixed, seed), outputs)

    def check(self, executable: Executable) -> tuple[Callable[[], object], float]:
        """Runs a kernel on every case, and raises WrongAnswerError if it fails one.

        It gives a call that runs the last case again, and the time that its first, cold call took.
        """
        program, updates = self.program, dict(self.program.updates)
        free = tuple(tensor for tensor in executable.signature.inputs if not tensor.constant)
        outputs = [g.as_tensor(t) for g, t in zip(self.outputs, program.outputs, strict=True)]
        for case in self.cases:
            constants = {t.name: case.inputs[t.name] for t in program.inputs if t.constant}
            caller = Caller(executable, constants, free)
            scratch = Guarded(executable.binary.scratch_bytes, 0)
            frame = caller.new_frame(scratch.bytes)
            frame.turn_to(caller.slots_at(self.point))
            read = (case.inputs[t.name] for t in free if t.name not in updates.values())
            call = partial(caller.call, frame, *read, *outputs)
            for tensor, guarded, array in zip(program.outputs, self.outputs, outputs, strict=True):
                guarded.poison()
                if tensor.name in updates:
                    array[...] = case.inputs[updates[tensor.name]]
            cold_s = seconds_for(call)
            if problem := case.problem(program, self.outputs, scratch.is_intact()):
                raise WrongAnswerError(at_point(self.point, problem))
        return call, cold_s


class Testbench:
    """A testbench holds a program's test cases, and runs compiled candidates on them.

    A program with ranges is checked at its least sizes too, and timed at its largest.
    """

    __test__ = False  # not for pytest to collect

    def __init__(self, program: Program, seed: int = 0) -> None:
        self._program = program
        self._instances = [Instance.of(program, at, seed) for at in usual_points(program.sizing)]

    @property
    def timed(self) -> Instance:
        return self._instances[-1]

    @property
    def inputs(self) -> dict[str, Array]:
        """The inputs of the last case, on which candidates are timed."""
        return self.timed.cases[-1].inputs

    def check(self, binary: Binary) -> tuple[Callable[[], object], float]:
        """Does `Instance.check` for each instance, and gives the result of the timed one."""
        executable = Executable(self._program, binary)
        return [instance.check(executable) for instance in self._instances][-1]
