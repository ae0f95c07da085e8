"""The loops of one GPU nest as factors for each axis, which are easy to draw and to change."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import Pack
from tensor_ir.targets.gpu import WARP_THREADS

WHOLE = 0  # as `rounds`: as many as cover the axis


class Factors(NamedTuple):
    """How an axis is cut, outermost first. What remains outside is blocks, or a serial loop."""

    group: int = 1  # blocks that start one after the other, to share their reads in L2
    rounds: int = 1
    warps: int = 1
    repeats: int = 1
    threads: int = 1
    width: int = 1  # neighbouring elements of one thread, or of one matrix instruction

    @property
    def tile(self) -> int:
        """How many elements of the axis a block covers at once."""
        return self.warps * self.repeats * self.threads * self.width


@dataclass(frozen=True)
class Draft:
    """The loops of one nest as factors, with its packs in shared memory and its tensor-core axes."""

    factors: Mapping[str, Factors]  # in the order of the thread number's digits
    packs: tuple[Pack, ...] = ()  # their depth is set with the loops
    matrix: tuple[str, ...] = ()  # the row, column and reduced axes of a tensor-core instruction
    pad_rows: bool = False

    def with_factors(self, axis: str, **changes: int) -> Draft:
        return replace(self, factors={**self.factors, axis: self.factors[axis]._replace(**changes)})


class Cutter:
    """Hands out factors to axes, and keeps count of how much of each is left."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.left = dict(sizes)
        self.factors = dict.fromkeys(sizes, Factors())

    def give(self, role: str, total: int, axes: Sequence[str], exactly: bool = False) -> int:
        """Spreads `total` over `axes`, the last first, and gives what is left of it."""
        for axis in reversed(axes):
            left = self.left[axis]
            needed = 1 << (left - 1).bit_length() if role in ("threads", "warps") else left
            share = total if exactly else min(total, needed)
            own = self.factors[axis]
            self.factors[axis] = own._replace(**{role: getattr(own, role) * share})
            self.left[axis], total = ceil_div(left, share), total // share
        return total

    def share_warps(
        self, threads: int, rows: list[str], columns: list[str], rng: random.Random
    ) -> None:
        """Arranges a block's warps over the rows and the columns, about as a square."""
        warps = max(1, threads // WARP_THREADS)
        across = 1 << rng.choice([(warps.bit_length() - 1) // 2, warps.bit_length() // 2])
        rest = warps // across * self.give("warps", across, columns)
        self.give("warps", rest, columns + rows)

    def ordered(self, last: Sequence[str]) -> dict[str, Factors]:
        """Gives the factors, with the axes in `last` as the fastest digits of a thread's number."""
        return {a: f for a, f in self.factors.items() if a not in last} | {
            axis: self.factors[axis] for axis in last
        }
