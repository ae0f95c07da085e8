"""The tables of what the search may change in a GPU schedule, and the mutators in them."""

import random
from collections.abc import Mapping
from typing import TypeAlias

from search_space.gpu import moves
from search_space.gpu.context import NestContext
from search_space.gpu.draft import GpuSketch
from search_space.mutators import Move, Mutator, Parent, with_moves

GpuParent: TypeAlias = Parent[GpuSketch, NestContext]


def redraw_nest(parent: GpuParent, rng: random.Random) -> GpuSketch:
    """Has the nest drawn anew, and its producers with it, since their sizes follow from its own."""
    attachments = parent.sketch.attachments
    producers = [name for name, at in attachments.items() if at.consumer == parent.stage]
    return parent.sketch.without_drafts(parent.stage, *producers)


def make_moves(parent: GpuParent, rng: random.Random) -> GpuSketch:
    """Makes one or two of the small `MOVES`."""
    return with_moves(parent, MOVES, rng)


# Each with its weight, which says how often it is drawn relative to the others in its table.
MUTATORS: Mapping[Mutator, float] = {redraw_nest: 15, make_moves: 85}
MOVES: Mapping[Move, float] = {
    moves.resize: 10,
    moves.trade: 10,
    moves.change_buffers: 2,
    moves.change_pack: 4,
    moves.reorder_threads: 1,
    moves.pad_rows: 1,
}
