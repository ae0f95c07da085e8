"""Cuts a CPU plan into routines, which are functions that can be compiled one at a time.

Each launch is a routine, and so is each placed nest that does enough work to hide the cost of a call:

    parallel for t:                 launch Y:  parallel for t:
      for ...: V = transform(X)                  call V(t);  call M(t)
      for ...: M = product(V, W)                 for ...: Y = transform(M)
      for ...: Y = transform(M)     V(t):      for ...: V = transform(X)
                                    M(t):      for ...: M = product(V, W)

The candidates of a search mostly differ in one nest. So they have their other routines in common, and
those are compiled only once.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import cast

from codegen import ir
from codegen.builder import Builder
from codegen.lowering.buffers import buffer_references
from codegen.lowering.nests import Invocation, NestLowering, hardware_of
from codegen.lowering.sizes import fits, load_sizes, size_names
from tensor_ir.index import Index
from tensor_ir.plan.nest import Buffer, Loops, Memory, Nest, Plan
from tensor_ir.schedule import Schedule

_LEAST_STEPS = 2048  # of a formula on vectors, in one run; a call costs as much as a few dozen
_NO_MEMORY = Memory({}, 0, 0, 0)


@dataclass(frozen=True, eq=False)
class Source:
    """A source holds all that one routine is lowered from, and nothing else of its plan."""

    symbol: str
    parameters: tuple[str, ...] | None  # the outer loops' counters that it takes; None for a launch
    is_bind: bool
    nest: Nest
    invoked: Mapping[Nest, Invocation]  # the nests inside it that are routines of their own
    plan: Plan
    references: Mapping[str, ir.BufferRef]
    trips: Mapping[str, int]

    @property
    def key(self) -> Hashable:
        """A value that is equal for two sources only if they give the same routine."""
        plan = self.plan
        setting = (plan.graph, plan.target, plan.schedule.threads, self.is_bind)
        parts = (self.nest, plan.buffers, self.references, self.trips)
        return self.symbol, self.parameters, setting, self._as_value(parts)

    def _as_value(self, part: object) -> Hashable:
        """Turns the records that are compared by identity into tuples of their fields."""
        if isinstance(part, Nest) and part in self.invoked:
            return self.invoked[part]
        if isinstance(part, Nest | Loops | Buffer):
            return tuple([self._as_value(getattr(part, field.name)) for field in fields(part)])
        if isinstance(part, Mapping):
            return self._as_value(tuple(part.items()))
        return tuple(map(self._as_value, part)) if type(part) is tuple else part

    def lowered(self) -> ir.Routine:
        """Gives the routine's loop IR."""
        b = Builder(hardware_of(self.plan.target))
        lowering = NestLowering(self.plan, self.nest, b, self.references, self.trips, self.invoked)
        if self.parameters is None:
            lowering.launch(self.is_bind)
            return ir.Routine(self.symbol, None, b.finish())
        counters = {name: b.parameter() for name in self.parameters}
        sizes = {} if self.is_bind else load_sizes(b, self.plan.graph, self.references)
        lowering.emit({**counters, **sizes})
        return ir.Routine(self.symbol, tuple(counters.values()), b.finish())


def outline(plan: Plan) -> tuple[ir.Module, list[Source]]:
    """Gives a module that only lays out buffers and starts launches, and the sources of its routines."""
    sources: list[Source] = []
    bind: list[ir.Statement] = []
    runs, buffers = [], list[ir.BufferRef]()
    for number, own in enumerate(cast("list[Plan]", plan.with_pieces)):
        cutter, run = _Cutter(own, f"tw{number}."), ir.Block([])
        for launches, statements in ((own.bind, bind), (own.run, run.statements)):
            for launch in launches:
                sources += cutter.sources(launch, None, is_bind=statements is bind)
                statements.append(ir.Launch(sources[-1].symbol))
        runs.append(run)
        buffers += cutter.in_arenas
    tests = (fits(up_to, buffer_references(plan, {})) for up_to, _ in plan.pieces)
    pieces = tuple(zip(tests, runs[1:], strict=True))
    return ir.Module(tuple(buffers), ir.Block(bind), runs[0], pieces), sources


class _Cutter:
    """Finds the routines of a plan without pieces. Their symbols start with `prefix`."""

    def __init__(self, plan: Plan, prefix: str) -> None:
        self._plan, self._prefix = plan, prefix
        self._references = buffer_references(plan, plan.buffers)
        self.in_arenas = [
            reference._replace(symbol=f"{prefix}{name}.offsets")
            for name, reference in self._references.items()
            if name in plan.memory.offsets
        ]
        self._references |= {
            r.name: r._replace(offset_bytes=0, thread_bytes=0) for r in self.in_arenas
        }
        nests = (nest for launch in plan.bind + plan.run for nest in launch.walk())
        self._trips = {loop.counter: loop.trips for nest in nests for loop in nest.space.loops}

    def sources(
        self, nest: Nest, parameters: tuple[str, ...] | None, is_bind: bool
    ) -> Iterator[Source]:
        """Yields the sources of the routines inside a nest, and last its own."""
        own, invoked = [nest], {}
        for inner in own:
            for _, child in inner.children:
                if _hides_a_call(child):
                    invoked[child] = Invocation(self._prefix + child.name, self._moving(child))
                    yield from self.sources(child, invoked[child].counters, is_bind)
                else:
                    own.append(child)
        plan = self._plan
        buffers = {a.tensor: plan.buffers[a.tensor] for n in own for a in (*n.reads, n.write)}
        counters = [*(parameters or ()), *(loop.counter for n in own for loop in n.space.loops)]
        threads = plan.schedule.threads if parameters is None else 1
        yield Source(
            self._prefix + nest.name, parameters, is_bind, nest, invoked,
            Plan(plan.graph, Schedule((), (), threads), buffers, (), (), _NO_MEMORY, plan.target),
            {name: self._references[name] for name in (*buffers, *size_names(plan.graph))},
            {counter: self._trips[counter] for counter in counters},
        )  # fmt: skip

    def _moving(self, nest: Nest) -> tuple[str, ...]:
        """Lists the counters of the loops around a nest that move what it computes or touches."""
        indices, inside = list[Index](), set[str]()
        for inner in nest.walk():
            space = inner.space
            inside.update(loop.counter for loop in space.loops)
            indices += space.horizon[1] if space.horizon else ()
            for covered in space.ranges.values():
                indices += [covered.origin, *covered.ends, *covered.limits]
            for access in (*inner.reads, inner.write):
                indices += self._plan.buffers[access.tensor].origin
        return tuple(sorted({name for index in indices for name in index.variables()} - inside))


def _hides_a_call(nest: Nest) -> bool:
    """Tells whether a placed nest is to be a routine.

    One with streaming stores never is, since a function ends by waiting for those.
    """
    vectors = math.prod(nest.space.spans[0].values()) * nest.fresh_share / nest.space.lanes
    streams = any(inner.memory.stream for inner in nest.walk())
    return vectors * len(nest.formula.steps) >= _LEAST_STEPS and not streams
