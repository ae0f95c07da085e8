"""Updates: outputs that are written into an input, and the region of them that can change.

The language stays pure, so the program says what every element of the output is. Where it says that
an element keeps its old value, a kernel has nothing to do:

    Y[j,d] = where(p <= j < p + 8, pad(rows[j-p,d], 0), cache[j,d])    changes only j from p to p + 8

The position `p` may be a dim, or an input that holds one integer.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensor_ir.errors import WorkloadError
from tensor_ir.expression import Call, Const, Expr, IndexTest, IndexValue, Read, read_at
from tensor_ir.index import Index
from tensor_ir.program import Program, Stage
from tilewright_runtime.sizes import Dim, Size, dims_of, least, most
from tilewright_runtime.sizing import Condition
from tilewright_runtime.tensors import INTEGERS

_FARTHEST = 2**30  # a position further out than this is taken as this, since neither is in a tensor


class Interval(NamedTuple):
    """An interval is the places from `start` and below `stop` along one axis. Both may be sizes."""

    axis: str
    start: int
    stop: int


def changed_region(program: Program, stage: Stage) -> tuple[Interval, ...]:
    """Gives intervals outside of which a stage equals the input that it updates, if it updates one."""
    if (source := dict(program.updates).get(stage.name)) is None:
        return ()
    positions = {
        t.name: Index.of_size(Dim(t.name, -_FARTHEST, _FARTHEST).size)
        for t in program.inputs
        if t.dtype in INTEGERS
        and set(t.shape) <= {1}
        and t.name not in dict(program.updates).values()
    }
    tests = list(_Changes(read_at(source, stage.axes), positions).tests(stage.body))
    region = []
    for axis in stage.axes:
        starts, stops = [], []
        for test in tests:
            slope = test.slope(axis.name)
            if (
                slope in (1, -1)
                and (rest := (test - Index.of(axis.name, slope)).as_size) is not None
            ):
                starts += [rest] if slope < 0 else []
                stops += [1 - rest] if slope > 0 else []
        if (starts or stops) and axis.extent != 1:
            region.append(Interval(axis.name, [*starts, 0][0], [*stops, axis.extent][0]))
    return tuple(region)


class _Changes(NamedTuple):
    """Finds what must hold wherever an expression differs from `old`. A test is `index <= 0`."""

    old: Read
    positions: Mapping[str, Index]  # the value of each input that may be a position

    def tests(self, expr: Expr) -> Iterator[Index]:
        match expr:
            case Call("where", (condition, chosen, otherwise)) if self.old in (chosen, otherwise):
                holds = otherwise == self.old
                yield from self._implied(condition, holds)
                yield from self.tests(chosen if holds else otherwise)

    def _implied(self, condition: Expr, holds: bool) -> Iterator[Index]:
        """Yields the tests that follow if a condition holds, or if it does not."""
        match condition:
            case Call("not", (inner,)):
                yield from self._implied(inner, not holds)
            case Call("and" | "or" as joint, parts) if holds == (joint == "and"):
                for part in parts:
                    yield from self._implied(part, holds)
            case IndexTest(comparison, gap):
                yield from _as_tests(comparison, gap, holds)
            case Call("lt" | "le" | "eq" | "ne" as comparison, (left, right)):
                if (difference := self._index(Call("sub", (left, right)))) is not None:
                    yield from _as_tests(comparison, difference, holds)

    def _index(self, expr: Expr) -> Index | None:
        """Gives a sum of indices, whole numbers and positions as one index."""
        match expr:
            case IndexValue(index):
                return index
            case Const(value) if abs(value) < _FARTHEST and value == int(value):
                return Index((), int(value))
            case Read(tensor, _, None):
                return self.positions.get(tensor)
            case Call("add" | "sub" as function, (left, right)):
                first, second = self._index(left), self._index(right)
                if first is not None and second is not None:
                    return first + second if function == "add" else first - second
        return None


def _as_tests(comparison: str, gap: Index, holds: bool) -> list[Index]:
    if comparison in ("eq", "ne"):
        return [gap, gap * -1] if holds == (comparison == "eq") else []
    at_most = gap + 1 if comparison == "lt" else gap
    return [at_most if holds else at_most * -1 + 1]


def room_conditions(program: Program) -> Iterator[Condition]:
    """Yields what a call must meet so that each region which moves lies inside its tensor."""
    inputs = {tensor.name for tensor in program.inputs}
    for stage in program.stages:
        extents = {axis.name: axis.extent for axis in stage.axes}
        for axis, start, stop in changed_region(program, stage):
            source = dict(program.updates)[stage.name]
            if isinstance(stop, Size) and most(stop - extents[axis]) > 0:
                yield Condition(stop, extents[axis], f"{source} is full")
            if least(start) < 0 and any(dim.name in inputs for dim in dims_of(start)):
                yield Condition(0, start, f"{source} is written before its start")


def check_updates(program: Program) -> None:
    """Raises WorkloadError unless each output that updates an input has that input's shape and dtype."""
    tensors = {tensor.name: tensor for tensor in program.inputs + program.outputs}
    sources = [source for _, source in program.updates]
    for output, source in program.updates:
        new, old = tensors[output], tensors[source]
        if old.constant or sources.count(source) > 1:
            problem = "is a constant" if old.constant else "is updated by two outputs"
            raise WorkloadError(f"{output} cannot be written into {source}, which {problem}")
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise WorkloadError(
                f"{output} is {new.dtype}{list(new.shape)}, so it cannot be written into {source}, "
                f"which is {old.dtype}{list(old.shape)}"
            )
