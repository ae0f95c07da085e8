"""Seeded random programs on awkward sizes, and random legal schedules for them."""

import math
import random
import re
from contextlib import suppress
from dataclasses import replace

from search_space.fusion import possible_epilogues
from tensor_ir.errors import ScheduleError, WorkloadError
from tensor_ir.plan.fusion import can_inline, fuse
from tensor_ir.schedule import INLINE, Loop, LoopKind, Pack, Place, PlaceKind, StageSchedule
from tensor_ir.workload import Workload
from tilewright_runtime.sizes import Dim, dims_of, least, most

COMMON_DTYPES = ("float32", "float64", "float16", "bfloat16", "int8", "int32")
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 23, 31, 32, 33)
_UNARY = (
    "-({})", "abs({})", "relu({})", "tanh({})", "erf({})", "sigmoid({})", "sin({})", "cos({})",
    "exp(tanh({}))", "sqrt(abs({}))", "log(1 + abs({}))", "rsqrt(2 + abs({}))", "({}) ** 2",
    "({}) / 3", "floor(2.5 * ({}))", "log({})", "cast(9 * {}, int8)", "cast({}, bfloat16)",
)  # fmt: skip
_BINARY = (
    "({} + {})", "({} - {})", "({} * {})", "({} * {})", "maximum({}, {})", "minimum({}, {})",
    "({} / (1.5 + abs({})))", "where({} > 0.1, {}, 0.25)",
)  # fmt: skip


class _Writer:
    sizes = SIZES

    def __init__(self, rng):
        self.rng, self.inputs, self.stages, self.count = rng, {}, {}, 0

    def stage(self, name):
        rng = self.rng
        sizes = rng.choices(self.sizes, k=rng.choice([0, 1, 2, 2, 2, 3]))
        if (
            self.stages and rng.random() < 0.7
        ):  # like an earlier stage, so that it can read that one
            earlier = rng.choice(list(self.stages.values()))
            sizes = [size - min(least(size) - 1, rng.choice([0, 0, 0, 1, 2])) for size in earlier]
        axes = dict(zip("ijk", sizes, strict=False))
        body = self.expression(axes, rng.randint(1, 3))
        if axes and rng.random() < 0.2:
            body = self.recurrence(name, axes, body)
        self.stages[name] = list(axes.values())
        binder = ",".join(f"{axis}:{size}" for axis, size in axes.items())
        return f"{name}[{binder}] = {body}" if axes else f"{name} = {body}"

    def recurrence(self, name, axes, body):
        rng = self.rng
        for _ in range(rng.choice([1, 1, 2])):
            carrier = rng.randrange(len(axes))
            shifts = (
                [0] * carrier
                + [rng.choice([1, 1, 2, 5])]
                + rng.choices([0, 0, 1, -1], k=len(axes) - carrier - 1)
            )
            indices = [f"{axis} - {shift}" for axis, shift in zip(axes, shifts, strict=True)]
            indices[carrier] += " - q" * (has_taps := rng.random() < 0.2)
            earlier = f"pad({name}[{', '.join(indices)}], {rng.choice([0, 1])})"
            earlier = f"mean[q:3]({earlier})" if has_taps else earlier
            body = rng.choice(
                ["0.5 * {} + {}", "maximum({}, {})", "{} / 4 - {}", "tanh({}) * {}"]
            ).format(earlier, body)
        return body

    def expression(self, axes, depth):
        rng, luck = self.rng, self.rng.random()
        if depth == 0:
            if luck < 0.07 and axes:
                return f"({rng.choice(list(axes))} - 2)"
            return self.read(axes) if luck < 0.93 else repr(round(rng.uniform(-2, 2), 2))
        if luck < 0.35 and len(axes) < 4:
            bound = {
                f"r{self.count + n}": rng.choice(self.sizes[: 18 - 10 * n])
                for n in range(rng.choice([1, 1, 2]))
            }
            self.count += 2
            inner = axes | bound
            body = (
                f"{self.read(inner)} * {self.read(inner)}"
                if luck < 0.18
                else self.expression(inner, depth - 1)
            )
            kind = rng.choice(["sum", "sum", "sum", "mean", "max", "min"])
            return f"{kind}[{','.join(f'{a}:{n}' for a, n in bound.items())}]({body})"
        parts = [self.expression(axes, depth - 1) for _ in range(1 if luck < 0.55 else 2)]
        if len(parts) == 1:
            return rng.choice(_UNARY).format(*parts)
        if luck > 0.93 and axes:
            first, second = rng.choices(list(axes), k=2)
            return (
                f"where({first} <= {second} + 1 and not {second} % 3 == 1, {parts[0]}, {parts[1]})"
            )
        return rng.choice(_BINARY).format(*parts)

    def index(self, axes, axis):
        """An index and the extent that it needs."""
        rng, size, luck = self.rng, axes[axis], self.rng.random()
        other = rng.choice(list(axes))
        return (
            (axis, size) if luck < 0.62
            else (f"{axis} + {(shift := rng.randint(1, 2))}", size + shift) if luck < 0.72
            else (f"{axis} + {other}", size + axes[other] - 1) if luck < 0.8
            else (f"{(stride := rng.choice([2, 3, 5]))} * {axis}", stride * (size - 1) + 1) if luck < 0.87
            else (f"{size - 1} - {axis}", size) if luck < 0.91
            else (f"{axis} // {(by := rng.choice([2, 3, 4]))}", (size - 1) // by + 1) if luck < 0.96
            else (f"({axis} - 3) % 4", 4)
        )  # fmt: skip

    def read(self, axes):
        rng, names = self.rng, list(axes)
        if self.stages and rng.random() < 0.55:
            name, shape = rng.choice(list(self.stages.items()))
            indices, fits = [], True
            for dimension, extent in enumerate(shape):
                in_order = dimension < len(names) and rng.random() < 0.8
                index, needed = (
                    self.index(axes, names[dimension] if in_order else rng.choice(names))
                    if axes
                    else ("0", 1)
                )
                indices.append(index)
                fits = fits and most(needed - extent) <= 0
        else:
            used = [axis for axis in names if rng.random() < 0.75]
            if rng.random() < 0.3:
                rng.shuffle(used)
            pairs = [self.index(axes, axis) for axis in used[:3]]
            name, indices, fits = f"X{len(self.inputs)}", [index for index, _ in pairs], True
            self.inputs[name] = [needed + rng.choice([0, 0, 0, 1]) for _, needed in pairs]
        if not indices:
            return name
        if fits and rng.random() < 0.85:
            return f"{name}[{', '.join(indices)}]"
        element = f"{name}[{', '.join(f'{index} - {rng.randint(0, 2)}' for index in indices)}]"
        return rng.choice([f"pad({element}, 0)", f"pad({element}, -1.5)", f"clamp({element})"])


class _IndexingWriter(_Writer):
    """Also writes gathers, argmax and argmin. `index_inputs` names the inputs that must be integers."""

    def __init__(self, rng):
        super().__init__(rng)
        self.index_inputs = set()

    def expression(self, axes, depth):
        if depth and len(axes) < 4 and self.rng.random() < 0.15:
            return self.first_place(axes, depth - 1)
        return super().expression(axes, depth)

    def first_place(self, axes, depth):
        rng, axis = self.rng, f"r{self.count}"
        self.count += 1
        size = rng.choice(SIZES)
        body = self.expression(axes | {axis: size}, depth)
        return f"{rng.choice(['argmax', 'argmin'])}[{axis}:{size}]({body})"

    def read(self, axes):
        rng = self.rng
        if rng.random() < 0.6:
            return super().read(axes)
        pairs = [self.index(axes, axis) for axis in axes if rng.random() < 0.6][:2]
        for _ in range(rng.choice([1, 1, 1, 2])):
            pairs.insert(rng.randint(0, len(pairs)), (self.data_index(axes), rng.choice(SIZES)))
        self.inputs[name := f"X{len(self.inputs)}"] = [size for _, size in pairs]
        return f"{name}[{', '.join(index for index, _ in pairs)}]"

    def data_index(self, axes):
        rng, luck = self.rng, self.rng.random()
        if luck < 0.15 and len(axes) < 4:
            return self.first_place(axes, 0)
        if luck < 0.3:
            return f"cast(3 * {super().read(axes)}, int16)"
        used = [axis for axis in axes if rng.random() < 0.5][:3]
        self.inputs[name := f"X{len(self.inputs)}"] = [axes[axis] for axis in used]
        self.index_inputs.add(name)
        return f"{name}[{', '.join(used)}]" if used else name


def random_workload(seed, dtypes=COMMON_DTYPES, indexing=False):
    rng = random.Random(seed)
    while True:
        writer = (_IndexingWriter if indexing else _Writer)(rng)
        lines = [writer.stage(f"S{number}") for number in range(rng.choice([1, 1, 2, 3, 4]))]
        dtype = rng.choice(["float32"] * 5 + ["float64"] * 2 + list(dtypes))
        inputs = {
            name: {
                "shape": shape,
                "dtype": dtype if rng.random() < 0.9 else rng.choice(dtypes),
            }
            for name, shape in writer.inputs.items()
        }
        for name in sorted(writer.index_inputs) if indexing else ():
            inputs[name]["dtype"] = rng.choice(["int64", "int32", "uint8"])
        constants = [name for name in inputs if rng.random() < 0.3]
        description = {"program": lines, "inputs": inputs, "constants": constants, "dtype": dtype}
        if rng.random() < 0.15:
            description["outputs"] = {
                name: rng.choice(["float32", dtype]) for name in writer.stages
            }
        try:
            return Workload.parse(description)
        except WorkloadError as error:
            assert "inputs; the limit" in str(error)


class _RangedWriter(_IndexingWriter):
    """Draws about half of its sizes from two dims, and also writes those into indices and values."""

    def __init__(self, rng):
        super().__init__(rng)
        t, u = (Dim(name, rng.choice([1, 1, 3]), rng.choice([4, 19, 40])).size for name in "tu")
        self.dims = t, u
        ranged = [t, u, t, u, t, t + u, 2 * t, t + 1, (u + 1) // 2]
        self.sizes = [size for pair in zip(ranged, SIZES[::2], strict=True) for size in pair]

    def index(self, axes, axis):
        luck, dim, size = self.rng.random(), self.rng.choice(self.dims), axes[axis]
        return (
            (f"{axis} + {dim}", size + dim) if luck < 0.05
            else (f"{axis} % {dim}", dim) if luck < 0.08
            else (f"{axis} // {dim}", size) if luck < 0.1
            else (f"{axis} * {dim}", size * dim) if luck < 0.12
            else super().index(axes, axis)
        )  # fmt: skip

    def expression(self, axes, depth):
        if not depth and self.rng.random() < 0.05:
            return str(self.rng.choice(self.dims))
        return super().expression(axes, depth)

    def read(self, axes):
        return (_IndexingWriter if self.rng.random() < 0.2 else _Writer).read(self, axes)


def random_ranged_workload(seed):
    """A random program in which some sizes are ranges."""
    rng = random.Random(seed)
    while True:
        writer = _RangedWriter(rng)
        lines = [writer.stage(f"S{number}") for number in range(rng.choice([1, 1, 2, 3]))]
        inputs = {
            name: {
                "shape": [size if isinstance(size, int) else str(size) for size in shape],
                "dtype": "int32" if name in writer.index_inputs else "float32",
            }
            for name, shape in writer.inputs.items()
        }
        constants = [
            x for x, shape in writer.inputs.items() if not dims_of(*shape) and rng.random() < 0.5
        ]
        words = set(re.findall(r"\w+", " ".join([*lines, *map(str, writer.inputs.values())])))
        dims = {name: [first, last] for name, first, last in dims_of(*writer.dims) if name in words}
        if dims and all(math.prod(map(most, shape)) < 10**6 for shape in writer.inputs.values()):
            with suppress(WorkloadError):  # a dim may cancel out, or be in no stage that is read
                return Workload.parse(
                    {"program": lines, "inputs": inputs, "constants": constants, "dims": dims}
                )


def schedule_from_space(space, rng):
    """A sample, moved about by a few mutations."""
    schedule = space.sample(rng) or rng.choice(space.seeds())
    for _ in range(rng.randint(0, 6)):
        schedule = space.mutate(schedule, rng) or schedule
    return schedule


def wild_schedule(space, rng):
    """Any legal schedule, not only one that the space's rules favour."""
    space = rng.choice(list(getattr(space, "parts", {(): space}).values()))
    graph = space.graph
    inlined = frozenset(s.name for s in graph.stages if can_inline(graph, s) and rng.random() < 0.4)
    epilogues = frozenset(
        pair for pair in sorted(possible_epilogues(graph, inlined)) if rng.random() < 0.7
    )
    stages = {name: StageSchedule(name, INLINE) for name in graph.stage}
    stages |= {name: StageSchedule(name, Place(PlaceKind.EPILOGUE, of)) for of, name in epilogues}
    owners = [group.stage for group in fuse(graph, inlined, epilogues)]
    for owner in owners:
        loops = tuple(Loop(axis, 1) for axis in owner.extents)
        stages[owner.name] = StageSchedule(
            owner.name, loops=loops, accumulate_at=len(owner.axes) * bool(owner.reducer)
        )

    def whole():
        return replace(
            space.seeds()[0], stages=tuple(stages.values()), threads=space.target.threads
        )

    def attempt(changed):
        before, stages[changed.stage] = stages[changed.stage], changed
        try:
            space.plan(whole())
        except ScheduleError:
            stages[changed.stage] = before
        return stages[changed.stage] is changed

    for number, owner in reversed(list(enumerate(owners))):
        for _ in range(6):
            host = rng.choice(owners[number:]).name
            place = (
                Place(rng.choice([PlaceKind.AT] * 3 + [PlaceKind.WITH]), host, rng.randint(0, 3))
                if host != owner.name
                else Place()
            )
            if attempt(_wild_loops(owner, place, space.target.lanes(graph.lane_dtype), rng)):
                break
        for choice in (
            {"rolling": True},
            {"pad_rows": True},
            {"prefetch_bytes": 200},
            {"stream": True},
            {"narrow_panels": True},
        ):
            if rng.random() < 0.5:
                attempt(
                    replace(stages[owner.name], memory=stages[owner.name].memory._replace(**choice))
                )
        for read in range(len(owner.reads)):
            if rng.random() < 0.35:
                current = stages[owner.name]
                attempt(replace(current, packs=(*current.packs, Pack(read, rng.randint(0, 3)))))
    return whole()


def _wild_loops(owner, place, lanes, rng):
    axes, reduced = list(owner.extents), {axis.name for axis in owner.reduced}
    vector = rng.choice(axes) if axes and rng.random() < 0.85 else None
    steps = dict.fromkeys(axes, 1)
    inner = []
    if vector:
        inner, steps[vector] = (
            [Loop(vector, 1, LoopKind.VECTOR)],
            rng.choice([2, 3, lanes, lanes, lanes // 2]),
        )
    for axis in rng.sample(axes, min(len(axes), rng.randint(0, 2))):
        inner.insert(0, Loop(axis, steps[axis], LoopKind.UNROLL))
        steps[axis] *= rng.randint(2, 5)
    levels = [axis for axis in axes for _ in range(rng.choice([1, 1, 2, 3]))]
    rng.shuffle(levels)
    if rng.random() < 0.6:
        levels.sort(key=lambda axis: axis not in reduced and rng.random() < 0.9)
    outer = []
    for axis in levels:
        outer.insert(0, Loop(axis, steps[axis]))
        steps[axis] *= rng.randint(1, 4)
    for number in range(min(len(outer), rng.randint(0, 2)) if place.kind is PlaceKind.ROOT else 0):
        if outer[number].axis in reduced or any(
            loop.axis == outer[number].axis for loop in outer[:number]
        ):
            break
        outer[number] = outer[number]._replace(kind=LoopKind.PARALLEL)
    least = max((n + 1 for n, loop in enumerate(outer) if loop.axis not in reduced), default=0)
    accumulate_at = rng.choice([least, least, rng.randint(least, len(outer))]) if reduced else 0
    return StageSchedule(owner.name, place, (*outer, *inner), accumulate_at=accumulate_at)
