"""The schedule of a loop nest: a tree of new loops, with the statements as its leaves.

Each loop has a row for each statement inside it, and runs an instance on the trip `row // step`. That one
rule expresses interchange, fusion, fission, shifting, skewing and tiling:

    {"rows": {"s0": [2, 1, 0], "s1": [2, 1, 1]}, "step": 32, "body": [...]}

runs s0 for counters (t, i) on trip (2t + i) // 32, and s1 on trip (2t + i + 1) // 32. Reading a tree from
JSON checks only its form; `legality` checks the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tensor_ir import limits
from tensor_ir.errors import ScheduleError, shown
from tensor_ir.fields import choice, flag, listed, record, whole_number
from tensor_ir.loops.affine import Affine
from tilewright_runtime.caching import cached_property

if TYPE_CHECKING:
    from tensor_ir.schedule import Schedule

MOST_UNROLL = 16
NUMBA_KERNELS = ("serial", "parallel")


class Row(NamedTuple):
    """A row is a sum of multiples of one statement's counters, plus a shift."""

    coefficients: tuple[int, ...]
    shift: int = 0

    @staticmethod
    def unit(counter: int | None, depth: int) -> Row:
        """Gives the row that is one of so many counters, or for None, the row that is 0."""
        return Row(tuple(int(own == counter) for own in range(depth)))

    @property
    def affine(self) -> Affine:
        return Affine.linear(self.coefficients, self.shift)


class Kind(StrEnum):
    """The way in which a loop's trips are run."""

    SERIAL = "serial"
    PARALLEL = (
        "parallel"  # by threads; such loops directly inside one another are shared out as one
    )
    WAVEFRONT = "wavefront"  # with the one loop inside it: by diagonals, each of them in parallel
    VECTOR = "vector"  # in the lanes of vectors; it holds only statements


@dataclass(frozen=True)
class Loop:
    """A loop of a schedule. One whose `step` is above 1 walks tiles.

    With `unroll`, a serial loop runs so many trips together in its innermost loops (unroll-and-jam), and a
    vector loop takes so many vectors at a time.
    """

    rows: tuple[tuple[str, Row], ...]
    body: tuple[Node, ...]
    step: int = 1
    kind: Kind = Kind.SERIAL
    unroll: int = 1

    @cached_property
    def row_of(self) -> dict[str, Row]:
        return dict(self.rows)

    @property
    def is_innermost(self) -> bool:
        return all(isinstance(node, str) for node in self.body)

    @property
    def is_jammed(self) -> bool:
        return self.unroll > 1 and self.kind is not Kind.VECTOR

    @property
    def only_child(self) -> Loop | None:
        return self.body[0] if len(self.body) == 1 and isinstance(self.body[0], Loop) else None

    @cached_property
    def _hash(self) -> int:
        return hash((self.rows, self.body, self.step, self.kind, self.unroll))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the fields alone, since a string's hash differs between processes."""
        return Loop, (self.rows, self.body, self.step, self.kind, self.unroll)


class Product(NamedTuple):
    """A product hands the present tile of a statement to a tensor kernel with this schedule.

    A tile that is no pure product, such as one on a diagonal, is left to a later node of the same body.
    """

    statement: str
    kernel: Schedule


Node: TypeAlias = Loop | Product | str


def names_in(node: Node) -> Iterable[str]:
    """Gives the statements that a node runs some instances of."""
    if isinstance(node, Loop):
        return node.row_of
    return [node if isinstance(node, str) else node.statement]


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, Loop):
            yield from walk(node.body)


def band_of(loop: Loop) -> list[Loop]:
    """Gives the loop, with those inside it that its threads share out along with it."""
    child = loop.only_child
    if child and loop.kind is Kind.WAVEFRONT:
        return [loop, child]
    if child and loop.kind is child.kind is Kind.PARALLEL:
        return [loop, *band_of(child)]
    return [loop]


class LoopSchedule(NamedTuple):
    """The choices for a workload of plain loops."""

    nests: tuple[Node, ...]
    # An exact schedule gives Numba's very bits: it reorders no sum, and fuses no multiply and add.
    is_exact: bool = False
    numba: str = ""  # one of NUMBA_KERNELS, if Numba's own kernel is to run in place of the nests

    def to_json(self) -> dict[str, Any]:
        optional = {"exact": self.is_exact, "numba": self.numba}
        return {"nests": [*map(_to_json, self.nests)], **{k: v for k, v in optional.items() if v}}

    @staticmethod
    def from_json(value: object, read_kernel: Callable[[object], Schedule]) -> LoopSchedule:
        fields = record("loops", value, ["nests"], ["exact", "numba"], ScheduleError)
        numba = fields.get("numba", "")
        return LoopSchedule(
            _nodes(fields["nests"], read_kernel, depth=0),
            flag("exact", fields.get("exact", False), ScheduleError),
            "" if numba == "" else choice("kernel of Numba", numba, NUMBA_KERNELS, ScheduleError),
        )


def _to_json(node: Node) -> object:
    if isinstance(node, str):
        return node
    if isinstance(node, Product):
        return {"product": node.statement, "kernel": node.kernel.to_json()}
    choices = {"step": node.step, "kind": node.kind.value, "unroll": node.unroll}
    return {
        "rows": {name: [*row.coefficients, row.shift] for name, row in node.rows},
        **{key: value for key, value in choices.items() if value not in (1, Kind.SERIAL)},
        "body": [*map(_to_json, node.body)],
    }


def _nodes(
    value: object, read_kernel: Callable[[object], Schedule], depth: int
) -> tuple[Node, ...]:
    items = listed("a body", value, ScheduleError)
    if depth > limits.SCHEDULED_DEPTH or len(items) > 2 * limits.LOOP_STATEMENTS:
        raise ScheduleError(
            f"a schedule's loops may be {limits.SCHEDULED_DEPTH} deep, and a body may have "
            f"{2 * limits.LOOP_STATEMENTS} nodes"
        )
    return tuple(_node(item, read_kernel, depth) for item in items)


def _node(value: object, read_kernel: Callable[[object], Schedule], depth: int) -> Node:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping) and isinstance(value.get("product"), str):
        fields = record("a product", value, ["product", "kernel"], [], ScheduleError)
        return Product(fields["product"], read_kernel(fields["kernel"]))
    fields = record("a loop", value, ["rows", "body"], ["step", "kind", "unroll"], ScheduleError)
    rows = fields["rows"]
    if not (rows and isinstance(rows, Mapping) and all(isinstance(name, str) for name in rows)):
        raise ScheduleError(f"a loop's rows map statements to lists of numbers, not {shown(rows)}")
    return Loop(
        sorted_rows({name: _row(row) for name, row in rows.items()}),
        _nodes(fields["body"], read_kernel, depth + 1),
        whole_number("a step", fields.get("step", 1), error=ScheduleError),
        Kind(choice("loop kind", fields.get("kind", "serial"), list(Kind), ScheduleError)),
        whole_number("unroll", fields.get("unroll", 1), 1, MOST_UNROLL, ScheduleError),
    )


def sorted_rows(rows: Mapping[str, Row]) -> tuple[tuple[str, Row], ...]:
    """Gives rows as a loop holds them, with s2 before s10."""
    return tuple(sorted(rows.items(), key=lambda item: (len(item[0]), item[0])))


def _row(value: object) -> Row:
    numbers = listed("a row", value, ScheduleError)
    if not 1 <= len(numbers) <= limits.LOOP_DEPTH + 1:
        raise ScheduleError(f"a row has a number for each counter, and a shift, not {shown(value)}")
    *coefficients, shift = (
        whole_number("a row's entry", n, -(2**40), error=ScheduleError) for n in numbers
    )
    return Row(tuple(coefficients), shift)
