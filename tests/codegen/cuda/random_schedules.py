"""Any legal GPU schedule, not only one that the space's rules favour."""

from dataclasses import replace

from search_space.fusion import possible_epilogues
from search_space.gpu.draft import write_nest
from search_space.gpu.factors import Draft, Factors
from tensor_ir.errors import ScheduleError
from tensor_ir.plan.fusion import can_inline, fuse
from tensor_ir.schedule import (
    INLINE,
    ROOT,
    Loop,
    LoopKind,
    MemoryChoices,
    Pack,
    Place,
    PlaceKind,
    Schedule,
    StageSchedule,
)


def wild_gpu_schedule(space, rng):
    rewrites = rng.choice(space.rewrite_choices)
    graph = space.parts[rewrites].graph
    inlined = frozenset(s.name for s in graph.stages if can_inline(graph, s) and rng.random() < 0.4)
    pairs = sorted(possible_epilogues(graph, inlined))
    epilogues = frozenset(pair for pair in pairs if rng.random() < 0.7)
    stages = {name: StageSchedule(name, INLINE) for name in graph.stage}
    stages |= {name: StageSchedule(name, Place(PlaceKind.EPILOGUE, of)) for of, name in epilogues}
    owners = [group.stage for group in fuse(graph, inlined, epilogues)]
    for owner in owners:
        stages[owner.name] = write_nest(
            owner, Draft(dict.fromkeys(owner.extents, Factors())), ROOT
        )[0]

    def attempt(changed):
        try:
            space.plan(Schedule(rewrites, tuple((stages | {changed.stage: changed}).values()), 1))
        except ScheduleError:
            return False
        stages[changed.stage] = changed
        return True

    for number, owner in reversed(list(enumerate(owners))):
        for _ in range(12):
            host, kind = rng.choice(owners[number:]).name, rng.choice(["at", "at", "at", "with"])
            place = ROOT if host == owner.name else Place(PlaceKind(kind), host, rng.randint(0, 4))
            if attempt(_wild_loops(owner, place, rng)):
                break
        if rng.random() < 0.4:
            attempt(replace(stages[owner.name], memory=MemoryChoices(pad_rows=True)))
        for read in (read for read in range(len(owner.reads)) if rng.random() < 0.5):
            current = stages[owner.name]
            for _ in range(4):
                along = rng.choice(["", *owner.reads[read].variables()])
                pad, swizzle = rng.choice([(0, False), (1, False), (4, False), (0, True)])
                pack = Pack(read, rng.randint(0, 4), rng.choice([1, 2, 3]), along, pad, swizzle)
                if attempt(replace(current, packs=(*current.packs, pack))):
                    break
    return Schedule(rewrites, tuple(stages.values()), 1)


def _wild_loops(owner, place, rng):
    axes, reduced = list(owner.extents), [axis.name for axis in owner.reduced]
    spatial = [axis for axis in axes if axis not in reduced]
    steps, loops = dict.fromkeys(axes, 1), []

    def wrap(axis, kind, counts):
        loops.insert(0, Loop(axis, steps[axis], kind))
        steps[axis] *= rng.choice(counts)

    for _ in range(rng.randint(0, 5) if axes else 0):
        kind = rng.choice([LoopKind.UNROLL] * 2 + [LoopKind.THREAD] * 3 + [LoopKind.WARP])
        wrap(rng.choice(axes), kind, [2, 3, 4, 4, 8] if kind is LoopKind.THREAD else [2, 2, 3, 4])
    for group in (reduced, spatial):
        inner = len(loops)
        levels = [axis for axis in group for _ in range(rng.choice([1, 1, 2]))]
        for axis in rng.sample(levels, len(levels)):
            wrap(axis, LoopKind.SERIAL, [1, 2, 3, 4])
    accumulate_at = len(loops) - inner
    for number in range(rng.randint(0, accumulate_at) if place == ROOT else 0):
        loops[number] = loops[number]._replace(kind=LoopKind.BLOCK)
    return StageSchedule(owner.name, place, tuple(loops), (), accumulate_at * bool(reduced))
