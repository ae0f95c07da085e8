"""The tables of what the search may change in a CPU schedule, and the mutators in them."""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from search_space.cpu import moves
from search_space.cpu.context import NestContext
from search_space.cpu.draft import CpuSketch
from search_space.cpu.placing import placement_changes
from search_space.cpu.sampling import sample_draft, with_sampled_packs
from search_space.mutators import Move, Mutator, Parent, with_moves
from tensor_ir.targets.cpu import Target

CpuParent: TypeAlias = Parent[CpuSketch, NestContext]


def thread_counts(target: Target) -> list[int]:
    """Lists the numbers of threads that are worth trying: all, half of them, and so on down to one."""
    return [target.threads >> halvings for halvings in range(target.threads.bit_length())]


def move_stage(parent: CpuParent, rng: random.Random) -> CpuSketch | None:
    """Changes the place of any one stage: inlined, an epilogue, inside a consumer or at the root."""
    changes = list(placement_changes(parent.sketch, parent.context.graph))
    return rng.choice(changes) if changes else None


def change_threads(parent: CpuParent, rng: random.Random) -> CpuSketch | None:
    """Runs the same loops on another number of threads."""
    others = [n for n in thread_counts(parent.context.target) if n != parent.sketch.threads]
    return replace(parent.sketch, threads=rng.choice(others)) if others else None


def redraw_tile(parent: CpuParent, rng: random.Random) -> CpuSketch:
    """Draws a new register tile and the packs that suit it, and keeps the loops around them."""
    sketch, stage, context = parent
    retiled = replace(sketch.drafts[stage], tile=context.sample_tile(rng, temperature=1))
    return sketch.with_draft(stage, with_sampled_packs(retiled, context, rng, temperature=1))


def redraw_nest(parent: CpuParent, rng: random.Random) -> CpuSketch:
    """Draws the whole nest anew. Its producers stay in it, just inside the parallel loops."""
    sketch, stage, context = parent
    fresh = sample_draft(context, sketch.threads_for(stage), rng, temperature=1)
    return sketch.with_draft(
        stage, fresh.inserted(fresh.parallel_count, *sketch.drafts[stage].producers)
    )


def copy_twin(parent: CpuParent, rng: random.Random) -> CpuSketch | None:
    """Gives the nest the register tile of another with the same axes and sizes.

    What the search has found for one such nest is likely to suit the other.
    """
    sketch, stage, context = parent
    stages, own = context.graph.stage, sketch.drafts[stage]
    tiles = [
        twin.tile
        for name, twin in sketch.drafts.items()
        if stages[name].extents == stages[stage].extents and twin.tile != own.tile
    ]
    return sketch.with_draft(stage, replace(own, tile=rng.choice(tiles))) if tiles else None


def make_moves(parent: CpuParent, rng: random.Random) -> CpuSketch:
    """Makes one or two of the small `MOVES`."""
    return with_moves(parent, MOVES, rng)


# Each with its weight, which says how often it is drawn relative to the others in its table.
MUTATORS: Mapping[Mutator, float] = {
    move_stage: 12,
    change_threads: 3,
    redraw_tile: 5,
    redraw_nest: 7,
    copy_twin: 5,
    make_moves: 73,
}
MOVES: Mapping[Move, float] = {
    moves.resize_tile: 1,
    moves.other_tile: 1,
    moves.unroll_reduction: 1,
    moves.reorder_reduction: 1,
    moves.resize_step: 1,
    moves.add_level: 1,
    moves.remove_level: 1,
    moves.reorder: 1,
    moves.move_producers: 1,
    moves.toggle_parallel: 1,
    moves.move_pack: 1,
    moves.change_memory: 1,
}
