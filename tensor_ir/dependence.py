"""Recurrences: which earlier elements a stage needs, and which loop orders respect that."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensor_ir.expression import Axis, Read
from tensor_ir.index import Index


class Dependence(NamedTuple):
    """An element needs the one that `read` names, `distances[axis]` before it (least, most)."""

    read: Read
    distances: Mapping[str, tuple[int, int]]

    @property
    def is_uniform(self) -> bool:
        return all(least == most for least, most in self.distances.values())

    @property
    def carrier(self) -> str | None:
        """The axis whose order makes it point backwards; None if it may not."""
        for axis, (least, _) in self.distances.items():
            if least:
                return axis if least > 0 else None
        return None

    def __str__(self) -> str:
        ranges = (str(a) if a == b else f"{a}..{b}" for a, b in self.distances.values())
        return f"({', '.join(ranges)})"


def dependences(
    name: str, axes: Sequence[Axis], reads: Iterable[Read], extents: Mapping[str, int]
) -> list[Dependence]:
    found = []
    for read in reads:
        if read.tensor == name:
            pairs = zip(axes, read.indices, strict=True)
            gaps = {
                axis.name: (Index.of(axis.name) - index).bounds(extents) for axis, index in pairs
            }
            found.append(Dependence(read, gaps))
    return found
