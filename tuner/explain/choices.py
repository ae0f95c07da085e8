"""Says in words what the schedule of a tensor program does, in the caller's names."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tensor_ir.byte_sizes import format_bytes
from tensor_ir.plan.nest import Nest
from tensor_ir.schedule import LoopKind, PlaceKind
from tuner.answer import Answer
from tuner.explain import rewrites
from tuner.explain.quantities import threads_of

_NESTS_SHOWN = 3  # of the heaviest; the loop nest has the others
_NAMES_SHOWN = 6
_MANNERS = {
    LoopKind.PARALLEL: "across threads",
    LoopKind.BLOCK: "across blocks",
    LoopKind.SERIAL: "in turn",
    LoopKind.WARP: "across warps",
    LoopKind.THREAD: "across threads",
    LoopKind.UNROLL: "unrolled",
    LoopKind.VECTOR: "in vector lanes",
    LoopKind.MATRIX: "in a tensor-core instruction",
}
_PLACES = {
    PlaceKind.INLINE: "Worked out where they are read, with no buffer",
    PlaceKind.AT: "Computed a piece at a time, inside the loops that use them",
    PlaceKind.WITH: "Computed in the loops of another stage, tile by tile",
    PlaceKind.EPILOGUE: "Applied to a finished sum while it is still in registers",
}


def choices(answer: Answer) -> dict[str, list[str]]:
    """Gives the sentences about each topic."""
    words = _Words(answer)
    rewritten = [*map(rewrites.described, answer.schedule.rewrites)]
    return {
        "tiles": [*map(words.tiles, words.heaviest)],
        "loop order": [*map(words.loop_order, words.heaviest)],
        "packing": [*words.packing()] or ["Nothing is packed: each input is read where it lies."],
        "fusion": [*words.fusion()],
        "rewrites": rewritten or ["None. Only a sum's order and its rounding may differ."],
        "instructions": [*words.instructions()],
        "threads": [*words.threads()],
    }


def listed(names: Iterable[str]) -> str:
    """Joins distinct names with commas, and counts those that would make the list too long."""
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _NAMES_SHOWN
    return ", ".join(distinct[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


class _Words:
    """Writes the sentences about one plan."""

    def __init__(self, answer: Answer) -> None:
        self._plan, self._labels = answer.plan, answer.task.workload.labels
        self._nests = [nest for run in self._plan.run for nest in run.walk() if not nest.is_pack]
        stages = self._plan.graph.stage
        by_work = sorted(self._nests, key=lambda nest: -stages[nest.name].points)
        self.heaviest = by_work[:_NESTS_SHOWN]

    def _name(self, nest: Nest) -> str:
        return self._labels.tensor(nest.write.tensor)

    def _sizes(self, nest: Nest, spans: Mapping[str, int]) -> str:
        sides = (
            f"{self._labels.within(nest.name, axis)}={n}" for axis, n in spans.items() if n > 1
        )
        return ", ".join(sides)

    def tiles(self, nest: Nest) -> str:
        space, parts = nest.space, []
        shared = len(space.parallel)
        if any(loop.trips > 1 for loop in space.parallel):
            parts.append(
                f"is shared out in pieces of {self._sizes(nest, space.spans[shared]) or 1}"
            )
        serial = [loop for loop in space.walking[shared:] if loop.trips > 1]
        blocks = {
            loop.axis: loop.step
            for depth, loop in enumerate(serial)
            if any(inner.axis == loop.axis for inner in serial[depth + 1 :])
        }
        if sizes := self._sizes(nest, blocks):
            parts.append(f"is cut into cache blocks of {sizes}")
        tile = self._sizes(nest, space.spans[len(space.walking)])
        parts.append(f"has an innermost tile of {tile}" if tile else "takes one element at a time")
        if nest.reducer:
            parts.append(f"accumulates {self._plan.accumulator_note(nest, 'each sum in passes')}")
        return f"{self._name(nest)} {'; '.join(parts)}."

    def loop_order(self, nest: Nest) -> str:
        loops = (loop for loop in nest.space.loops if loop.trips > 1)
        runs = [
            f"{', '.join(self._labels.within(nest.name, loop.axis) for loop in run)} {_MANNERS[kind]}"
            for kind, run in itertools.groupby(loops, lambda loop: loop.kind)
        ]
        return f"{self._name(nest)}, from the outside in: {'; '.join(runs) or 'no loop'}."

    def packing(self) -> Iterator[str]:
        for nest in self._plan.bind:
            yield (
                f"{self._sources(nest)} is laid out once, in bind, in the order in which it is read "
                f"({self._size(nest)})."
            )
        for nest in (nest for run in self._plan.run for nest in run.walk() if nest.is_pack):
            copies = self._plan.buffers[nest.write.tensor].copies
            ahead = f", with {copies} buffers so that it is fetched ahead" if copies > 1 else ""
            yield f"{self._sources(nest)} is copied on each call, {self._size(nest)} at a time{ahead}."

    def _sources(self, nest: Nest) -> str:
        return listed(self._labels.tensor(read.tensor) for read in nest.reads) or self._name(nest)

    def _size(self, nest: Nest) -> str:
        return format_bytes(self._plan.buffers[nest.write.tensor].size_bytes)

    def fusion(self) -> Iterator[str]:
        stages, launches = self._plan.schedule.stages, len(self._plan.run)
        if len(stages) == 1:
            yield "There is only one stage."
            return
        yield f"{len(stages)} stages run as {launches} loop nest{'s' * (launches > 1)}."
        placed = defaultdict[PlaceKind, list[str]](list)
        for stage in stages:
            placed[stage.place.kind].append(self._labels.tensor(stage.stage))
        yield from (f"{how}: {listed(placed[k])}." for k, how in _PLACES.items() if placed[k])

    def instructions(self) -> Iterator[str]:
        plan, kinds = self._plan, {loop.kind for nest in self._nests for loop in nest.space.loops}
        lanes = max(nest.space.lanes for nest in self._nests)
        unit = f"vectors of {lanes} lanes" if lanes > 1 else "scalar instructions"
        unit = "tensor cores" if LoopKind.MATRIX in kinds else unit
        yield f"{plan.target.isa}: {unit}, with results in {plan.graph.lane_dtype}."
        if plan.instructions:
            yield f"Its dot products use {listed(plan.instructions)}."

    def threads(self) -> Iterator[str]:
        plan, names = self._plan, defaultdict[str, list[str]](list)
        for launch in plan.run:
            own = f"{threads_of(plan, launch)} of the target's {plan.target.threads} thread(s)"
            names[plan.launch_note(launch) or own].append(self._name(launch))
        yield from (f"{listed(own)}: {how.removeprefix('kernel: ')}." for how, own in names.items())
