"""The dependences of a recurrence: which of its own earlier elements a stage needs.

`tensor_ir.plan.loops` checks that a schedule's loops respect them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensor_ir.expression import Axis, Read
from tensor_ir.index import Index


class Dependence(NamedTuple):
    """A stage's read of its own elements, and how far back that lies along each axis.

    `distances` holds the least and the most for each axis. In `S[i,t]`, the read `S[i-1,t+1]` has
    `{"i": (1, 1), "t": (-1, -1)}`.
    """

    read: Read
    distances: Mapping[str, tuple[int, int]]

    @property
    def is_uniform(self) -> bool:
        """Whether the distances are the same for every element."""
        return all(least == most for least, most in self.distances.values())

    @property
    def carrier(self) -> str | None:
        """The first axis along which the element that is read surely comes earlier.

        It is None if there is none, or if the read may point forwards along an axis before it.
        """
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
    """Gives a dependence for each of `reads` in which the stage `name` reads itself."""
    found = []
    for read in reads:
        if read.tensor == name:
            pairs = zip(axes, read.indices, strict=True)
            gaps = {
                axis.name: (Index.of(axis.name) - index).bounds(extents) for axis, index in pairs
            }
            found.append(Dependence(read, gaps))
    return found
