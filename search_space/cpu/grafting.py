"""Carries a CPU schedule over to another program, one stage at a time.

The schedule of the *donor* goes to the stages that have the same form, whatever they compute:

    donor   pad  ->  convolution  ->  relu
    here    pad  ->  convolution  ->  bias  ->  x * sigmoid(x)

The copy, the convolution and the last stage take the donor's loops and places. The rules decide on
`bias`.
"""

import difflib
import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from search_space.cpu.adapting import fitted_sketches
from search_space.cpu.draft import CpuSketch, Draft, Item, PackMark, Tile, from_schedule
from search_space.fusion import possible_epilogues, sample_inlined
from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Axis, Const, Read
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import can_inline
from tensor_ir.schedule import Loop, Schedule
from tensor_ir.targets.cpu import Target

_UNUSED, _CONTIGUOUS, _STRIDED, _CONSTANT = "-", "c", "s", "!"


class Outline(NamedTuple):
    """An outline is what a schedule needs to know of a stage."""

    name: str
    form: str  # equal for stages that can take each other's loops
    extents: Mapping[str, int]  # the reduced axes come last
    reduced: int  # how many axes are
    # For each read, a letter for each axis that says how it moves the read, and a mark if it is constant.
    reads: Sequence[str]

    @property
    def stage(self) -> FlatStage:
        """A stage with these axes that computes nothing."""
        axes = tuple(Axis(*item) for item in self.extents.items())
        kept = len(axes) - self.reduced
        return FlatStage(
            self.name, axes[:kept], Const(0), "sum" if self.reduced else None, axes[kept:]
        )


class Donor(NamedTuple):
    """A donor is a schedule that did well, with the outlines of its graph."""

    outlines: Sequence[Outline]
    main: int  # the position of the stage with the most work
    dtype: str  # that its vectors were counted in
    schedule: Schedule
    target: Target


@functools.lru_cache(maxsize=64)
def outlines_of(graph: Graph) -> tuple[list[Outline], int]:
    """Gives the outline of each stage, and the position of the one with the most work."""
    outlines = []
    for stage in graph.stages:
        reads = [_pattern(graph, stage, read) for read in stage.reads]
        traits: list[Any] = [len(stage.axes), len(stage.reduced), len(stage.cases)]
        traits += [bool(stage.dependences), stage.name in graph.constants, stage.makes_words]
        if stage.reducer:
            traits += [len(stage.inner_axes), len(stage.fields), *sorted(set(map(_usage, reads)))]
        else:
            traits.append(any(read.border for read in stage.reads))
        form = " ".join(str(int(t) if isinstance(t, bool) else t) for t in traits)
        outlines.append(Outline(stage.name, form, stage.extents, len(stage.reduced), reads))
    work = [(s.name not in graph.constants, s.points, bool(s.reducer)) for s in graph.stages]
    return outlines, work.index(max(work))


def _pattern(graph: Graph, stage: FlatStage, read: Read) -> str:
    letters = (
        _UNUSED
        if axis not in read.slopes
        else _CONTIGUOUS
        if graph.slope(read, axis) == 1
        else _STRIDED
        for axis in stage.extents
    )
    return "".join(letters) + _CONSTANT * (read.tensor in graph.constants)


def _usage(pattern: str) -> str:
    """Keeps of a read's pattern only which axes it uses."""
    return pattern.removesuffix(_CONSTANT).replace(_CONTIGUOUS, _STRIDED)


def grafted_sketches(donor: Donor, graph: Graph, target: Target) -> Iterator[CpuSketch]:
    """Gives sketches for a graph whose main stage has the form of the donor's. Some drafts may be missing."""
    outlines, main = outlines_of(graph)
    theirs = {outline.name: outline.stage for outline in donor.outlines}
    source = from_schedule(donor.schedule, theirs)
    twins = _twins(outlines, main, donor)
    names = {twin.name: name for name, twin in twins.items()}
    inlined = sample_inlined(graph, random.Random(0), temperature=0).difference(twins)
    inlined |= {
        names[n] for n in source.inlined & names.keys() if can_inline(graph, graph.stage[names[n]])
    }
    try:
        possible = possible_epilogues(graph, inlined)
    except ScheduleError:  # too much was inlined
        return
    apart = {name for name, twin in twins.items() if twin.name in source.drafts}
    sketch = CpuSketch(
        inlined, frozenset(p for p in possible if not apart.issuperset(p)), {}, source.threads
    )
    nests, sizes = sketch.nests(graph), {}
    names = {old: new for old, new in names.items() if new in nests and old in source.drafts}
    for outline in (outline for outline in outlines if outline.name in nests):
        twin, placed = twins.get(outline.name), names
        if (
            twin is None and outline.form == outlines[main].form
        ):  # it is one more like the main stage
            twin, placed = donor.outlines[donor.main], {}
        consumer = source.consumer_of.get(twin.name) if twin else None
        if twin and twin.name in source.drafts and (consumer is None or consumer in placed):
            draft = _renamed(source.drafts[twin.name], twin, outline, placed)
            sketch = sketch.with_draft(outline.name, draft)
            sizes[outline.name] = dict(zip(outline.extents, twin.extents.values(), strict=True))
    yield from fitted_sketches(sketch, sizes, donor.target, donor.dtype, graph, target)


def _twins(outlines: Sequence[Outline], main: int, donor: Donor) -> dict[str, Outline]:
    """Pairs stages of one form in their order, before the main stages and after them, last ones first."""
    twins = {outlines[main].name: donor.outlines[donor.main]}
    for ours, theirs in (
        (outlines[:main][::-1], donor.outlines[: donor.main][::-1]),
        (outlines[:main:-1], donor.outlines[: donor.main : -1]),
    ):
        matcher = difflib.SequenceMatcher(None, [o.form for o in ours], [o.form for o in theirs])
        for own, other, count in matcher.get_matching_blocks():
            twins |= {ours[own + n].name: theirs[other + n] for n in range(count)}
    return twins


def _renamed(draft: Draft, old: Outline, new: Outline, stages: Mapping[str, str]) -> Draft:
    """Restates a draft in the axes, reads and producers of another stage."""
    axes = dict(zip(old.extents, new.extents, strict=True))

    def alike(number: int) -> list[int]:
        usage = _usage(old.reads[number])
        return [n for n, pattern in enumerate(new.reads) if _usage(pattern) == usage][:1]

    outer: list[Item] = []
    packed = {n for number in draft.root_packs for n in alike(number)}
    root_packs = frozenset(packed)
    for item in draft.outer:
        if isinstance(item, Loop):
            outer.append(item._replace(axis=axes[item.axis]))
        elif isinstance(item, PackMark):
            outer += [PackMark(n) for n in alike(item.read) if n not in packed]
            packed.update(alike(item.read))
        elif item.stage in stages:
            outer.append(replace(item, stage=stages[item.stage]))
    unroll = tuple(sorted((axes[axis], copies) for axis, copies in draft.tile.unroll))
    tile = Tile(draft.tile.vector and axes[draft.tile.vector], draft.tile.lanes, unroll)
    reducing = tuple(axes[axis] for axis in draft.reducing)
    return Draft(tile, tuple(outer), reducing, root_packs, draft.memory)
