"""The inputs that candidates are checked on, each with the range that every output must lie in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from measure.indices import index_ranges
from measure.reference.evaluate import evaluate
from measure.reference.expectation import Expectation
from measure.reference.grids import Array
from measure.reference.recurrence import linear_step
from measure.reference.sampling import MAX_COST, choose_grids, total_cost
from tensor_ir.expression import Reduce, count_of, walk
from tensor_ir.program import Program
from tensor_ir.rounding import round_up
from tilewright_runtime.cpu.loader import aligned_bytes
from tilewright_runtime.tensors import Tensor

GUARD_BYTES = 4096
POISON = 0xFFFA  # repeated, it is a NaN of every float dtype, and one that arithmetic never makes
NUMPY_OFFSET = 16  # a large NumPy array starts this far into a page, so callers pass this too
STRAY_WRITE, CHANGED_INPUT = "it wrote outside its buffers", "it changed an input"
_LONG_SUM = 8192  # in a sum with more terms, the rounding error allowed could hide a missing one
_CHECKED_BYTES_PER_S = 5e8  # of memory that a check maps, poisons and reads through
_LONG_TRUNCATED_SUM = 4096  # on tensor cores the bound reaches the size of one term sooner
# Magnitudes stay clear of zero, so that no term of a sum is too small to be missed.
_DRAWS = ((1.0, True), (1.0, False), (1 / 16, True), (1 / 64, False), (8.0, False))  # scale, signed

_LOOP_OUTPUT_COPIES = 4
_TELLING_ENOUGH = 0.5  # a draw with a greater `telling_share` ends the search for a better one
_FILLED_AT_ONCE = 1 << 18  # elements


class WrongAnswerError(Exception):
    """A candidate gave a wrong output, or touched memory that is not its own."""


class WrongOutputError(WrongAnswerError):
    """A candidate on a GPU gave a wrong output and damaged nothing, so its runner can go on."""


def is_poison(zone: Array) -> bool:
    return bool((zone.view(np.uint16) == POISON).all())


def poison_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Gives the least and the greatest bits of an element that no kernel writes.

    Any integer may be a right one, so for those the range is empty.
    """
    if dtype.kind == "b":
        return 2, 255
    if dtype.kind in "iu":
        return 1, 0
    poison = int(np.full(dtype.itemsize // 2, POISON, np.uint16).view(f"u{dtype.itemsize}")[0])
    return poison, poison


def _holds_poison(output: Array) -> bool:
    """Tells whether an output has an element that no kernel writes."""
    bits, (least, most) = output.view(f"u{output.itemsize}"), poison_range(output.dtype)
    return least <= most and bool(bits.max() >= least and ((least <= bits) & (bits <= most)).any())


class Guarded:
    """An array between two guard zones, whose poison shows whether a kernel wrote past its ends."""

    def __init__(self, size_bytes: int, offset: int) -> None:
        self._start = GUARD_BYTES + offset
        self.memory = aligned_bytes(round_up(self._start + size_bytes + GUARD_BYTES, 8))
        self.poison()
        self.bytes = self.memory[self._start : self._start + size_bytes]

    def poison(self) -> None:
        self.memory.view(np.uint16).fill(POISON)

    def as_tensor(self, tensor: Tensor) -> Array:
        return self.bytes.view(tensor.array_dtype).reshape(tensor.shape)

    def is_intact(self) -> bool:
        """Tells whether both guard zones still hold only poison."""
        end = self._start + self.bytes.size
        odd = end % 2  # then the next byte is the upper half of a pattern
        zones = self.memory[: self._start], self.memory[end + odd :]
        return all(map(is_poison, zones)) and not (odd and self.memory[end] != POISON >> 8)

    def checksum(self) -> int:
        return int(self.memory.view(np.uint64).sum())


@dataclass
class Case:
    """One set of inputs, with their checksums and what is expected of each output."""

    guarded: list[Guarded]
    inputs: dict[str, Array]
    checksums: list[int]
    expectations: list[Expectation]

    @property
    def telling_share(self) -> float:
        return min(expectation.telling_share for expectation in self.expectations)

    def problem(
        self, program: Program, written: Sequence[Guarded], is_scratch_intact: bool
    ) -> str | None:
        """Gives what a kernel did wrong, or None. Its outputs must be poisoned before it runs."""
        if not (is_scratch_intact and all(guarded.is_intact() for guarded in written)):
            return STRAY_WRITE
        if [guarded.checksum() for guarded in self.guarded] != self.checksums:
            return CHANGED_INPUT
        return self.mismatch(
            [g.as_tensor(t) for g, t in zip(written, program.outputs, strict=True)]
        )

    def mismatch(self, outputs: Sequence[Array]) -> str | None:
        """Describes the first output that still holds poison or is out of range, or gives None."""
        for number, (output, expected) in enumerate(zip(outputs, self.expectations, strict=True)):
            if _holds_poison(output):
                return (
                    f"it left part of output {number} unwritten, or read memory that is not its own"
                )
            if mismatch := expected.mismatch(output):
                return f"in output {number}, {mismatch}"
        return None


def at_largest(program: Program) -> Program:
    """Gives the program with fixed sizes as which one with ranges is timed."""
    return program.at(program.sizing.largest)


def memory_needed_bytes(program: Program) -> int:
    """Estimates the memory for checking: tensors, reference and an unfused kernel's scratch."""
    if program.is_loops:  # what is written is also kept as it was, and as it should be
        return sum(t.size_bytes for t in (*program.inputs, *program.outputs * _LOOP_OUTPUT_COPIES))
    program = at_largest(program)
    inputs = sum(tensor.size_bytes * (2 if tensor.constant else 1) for tensor in program.inputs)
    outputs = sum(tensor.size_bytes for tensor in program.outputs)
    reference = min(sum(26 * math.prod(stage.shape) for stage in program.stages), 2**30)
    return inputs * _count_cases(program) + 2 * outputs + reference


def reference_estimate_s(program: Program) -> float:
    """Estimates how long `draw_cases` takes. `MAX_COST` is about a second's work."""
    if program.is_loops:  # its reference is compiled, and has the usual time limit alone
        return 0
    program = at_largest(program)
    cost = total_cost(program, choose_grids(program, np.random.default_rng(0)))
    drawing_s = 3 * sum(tensor.size_bytes for tensor in program.inputs) / _CHECKED_BYTES_PER_S
    return _count_cases(program) * (cost / MAX_COST + drawing_s)


def check_estimate_s(program: Program, latency_s: float, scratch_bytes: int) -> float:
    """Estimates how long it takes to check a candidate on every case."""
    program = at_largest(program)
    touched = scratch_bytes + sum(t.size_bytes for t in (*program.inputs, *program.outputs))
    return _count_cases(program) * (latency_s + touched / _CHECKED_BYTES_PER_S)


def _count_cases(program: Program) -> int:
    return 2 if _has_long_sum(program) else 1


def _has_long_sum(program: Program, tensor_cores: bool = False) -> bool:
    """Tells whether the program has a long sum or a linear recurrence, and so needs an exact case.

    With TF32 every sum counts as long, as its tolerance is then that wide.
    """
    longest = _LONG_TRUNCATED_SUM if tensor_cores else _LONG_SUM
    if program.numerics.tf32:
        longest = 0
    nodes = (node for stage in program.stages for node in walk(stage.body))
    sums = (node for node in nodes if isinstance(node, Reduce) and node.kind in ("sum", "mean"))
    return any(count_of(node.axes) > longest for node in sums) or any(
        map(linear_step, program.stages)
    )


def draw_cases(
    program: Program, seed: int = 0, offset: int = NUMPY_OFFSET, tensor_cores: bool = False
) -> list[Case]:
    """Draws one or two cases for a program. The one to time on comes last.

    Each input starts `offset` bytes into a page. `tensor_cores` says that the kernels to be checked
    may use them, which widens some bounds.
    """
    return _Drawer(program, np.random.default_rng(seed), offset, tensor_cores).cases()


class _Drawer:
    """Draws random inputs for a program, and works out what its outputs must be."""

    def __init__(
        self, program: Program, rng: np.random.Generator, offset: int, tensor_cores: bool
    ) -> None:
        self._offset, self._tensor_cores = offset, tensor_cores
        self._program, self._rng, self._grids = program, rng, choose_grids(program, rng)

    def cases(self) -> list[Case]:
        """Gives the draw that best shows up errors, after an exact case if one is needed."""
        best = None
        for scale, signed in _DRAWS:
            case = self._case(partial(self._fill_fractions, scale=scale, signed=signed), False)
            best = case if best is None or case.telling_share > best.telling_share else best
            if best.telling_share > _TELLING_ENOUGH:
                break
        assert best is not None
        # One term can hide in the rounding of a long sum, but a sum of ones and minus ones is exact.
        is_long = _has_long_sum(self._program, self._tensor_cores)
        exact = [self._case(self._fill_signs, True)] if is_long else []
        return [*exact, best]

    def _case(self, fill: Callable[[Array], None], integral: bool) -> Case:
        """Makes a case whose inputs `fill` writes. `integral` says that they are whole numbers."""
        program = self._program
        guarded = [Guarded(tensor.size_bytes, self._offset) for tensor in program.inputs]
        inputs = {t.name: g.as_tensor(t) for g, t in zip(guarded, program.inputs, strict=True)}
        valid = index_ranges(program)
        for name, array in inputs.items():
            flat = array.reshape(-1)
            fill_part = partial(self._fill_indices, valid[name]) if name in valid else fill
            for start in range(0, flat.size, _FILLED_AT_ONCE):
                fill_part(flat[start : start + _FILLED_AT_ONCE])
        reference = evaluate(program, inputs, self._grids, integral, self._tensor_cores)
        expectations = [Expectation(tensor, reference[tensor.name]) for tensor in program.outputs]
        return Case(guarded, inputs, [g.checksum() for g in guarded], expectations)

    def _fill_fractions(self, part: Array, scale: float, signed: bool) -> None:
        """Fills `part` with values of a magnitude between `scale / 4` and `scale`."""
        values = self._rng.random(part.size, np.float64 if part.dtype == np.float64 else np.float32)
        values -= 0.5
        values *= 1.5 * scale
        values += np.copysign(0.25 * scale, values)
        if part.dtype.kind == "i":  # all of int8 at scale 1, and at least 1
            values = np.copysign(np.clip(np.ceil(np.abs(values) * 127), 1, 127), values)
        elif part.dtype.kind == "u":  # with the top bit both set and clear at scale 1
            most = np.iinfo(part.dtype).max
            values = np.clip(np.ceil(np.abs(values) * most), 1, most)
        elif part.dtype.kind == "b":
            values = np.maximum(values, 0)
        part[:] = values if signed else np.abs(values)

    def _fill_indices(self, valid: tuple[int, int], part: Array) -> None:
        part[:] = self._rng.integers(*valid, part.size, endpoint=True)

    def _fill_signs(self, part: Array) -> None:
        """Fills `part` with 1 and -1, or with 1 and 0 if it has no negative values."""
        bits = self._rng.integers(0, 2, part.size, np.int8)
        part[:] = bits if part.dtype.kind in "ub" else bits * 2 - 1
