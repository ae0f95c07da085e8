"""The space of one loop nest on one target, as a search uses it."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress

from search_space.loops import moves
from search_space.loops.growth import Grower
from search_space.loops.style import USUAL_STYLES, Style
from tensor_ir.errors import ScheduleError, WorkloadError
from tensor_ir.loops.kernel_calls import tile_limit, tile_of
from tensor_ir.loops.plan import LoopPlan
from tensor_ir.loops.planner import plan_loops
from tensor_ir.loops.products import Axes, addends_of, kernel_workload
from tensor_ir.loops.program import LoopNest
from tensor_ir.loops.sites import Site, instance_count
from tensor_ir.loops.statements import Statement
from tensor_ir.loops.structure import require_well_formed, source_order
from tensor_ir.loops.tree import Kind, Loop, LoopSchedule, Node, Product, names_in
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target
from tilewright_runtime.caching import cached_property

_REGROWN_SHARE = 0.5  # of mutations; the others change a number
_TOP_SHARE = 0.4  # of regrowths, which start from the top
_STATEMENTS_PER_EFFORT = 2
_HEAVY_SHARE = 0.05  # of the instances of the statement that has the most


class LoopSpace:
    """The schedules of a loop nest. With `is_exact`, only those that give Numba's very bits.

    `choose_kernel` gives a schedule with one thread for the tensor program of a product.
    """

    def __init__(
        self,
        nest: LoopNest,
        target: Target,
        choose_kernel: Callable[[Program], Schedule],
        is_exact: bool = False,
    ) -> None:
        self.nest, self.target, self.is_exact = nest, target, is_exact
        self._choose_kernel, self._top = choose_kernel, Site.top(nest, is_exact)
        self._kernels: dict[tuple[Statement, Axes, int], Schedule | None] = {}
        counts = {statement.name: instance_count(statement) for statement in nest.body.statements}
        self._heavy = {
            name for name, count in counts.items() if count >= _HEAVY_SHARE * max(counts.values())
        }
        self.rejections = Counter[str]()
        self.effort = (
            1 + len(nest.body.statements) / _STATEMENTS_PER_EFFORT
        )  # of considering a candidate

    def as_written(self, numba: str = "") -> Schedule:
        """Gives the schedule that changes nothing, or that stands for one of Numba's own kernels."""
        loops = LoopSchedule(source_order(self.nest.body.statements), is_exact=True, numba=numba)
        return Schedule((), (), self.target.threads, loops=loops)

    def seeds(self) -> list[Schedule]:
        return list(self._seeds)

    def sample(self, rng: random.Random) -> Schedule | None:
        return self._schedule(self._grown(self._top, Style.drawn(rng), rng))

    def mutate(self, schedule: Schedule, rng: random.Random) -> Schedule | None:
        """Changes one number of a schedule, or grows some of its nodes anew."""
        if not (
            schedule.loops and schedule.loops.is_exact == self.is_exact and not schedule.loops.numba
        ):
            return self.sample(rng)
        if rng.random() >= _REGROWN_SHARE and (
            nearby := next(self.neighbours(schedule, rng), None)
        ):
            return nearby
        nests, site, path = schedule.loops.nests, self._top, list[int]()
        body = nests
        while rng.random() >= _TOP_SHARE and (
            loops := [n for n in body if isinstance(n, Loop) and not n.is_innermost]
        ):
            loop = rng.choice(loops)
            path.append(body.index(loop))
            site, body = site.inside(loop), loop.body
            if loop.kind is Kind.WAVEFRONT and (child := loop.only_child):
                path.append(0)
                site, body = site.inside(child), child.body
        first = rng.randrange(len(body))
        end = rng.choice([first + 1, rng.randint(first + 1, len(body))])
        if any(isinstance(node, Product) for node in body):
            first, end = 0, len(body)
        names = {name for node in body[first:end] for name in names_in(node)}
        grown = self._grown(site.among(names), Style.drawn(rng), rng)
        return self._schedule(grown and moves.spliced(nests, (*path, first), end - first, grown))

    def neighbours(self, schedule: Schedule, rng: random.Random) -> Iterator[Schedule]:
        """Gives every schedule that differs in one number, in random order."""
        if not schedule.loops or schedule.loops.numba:
            return
        nests = schedule.loops.nests
        changes = [
            (path, changed)
            for path, loop in moves.loops_in(nests)
            for changed in (*moves.variants(loop), *moves.resized_together(loop))
        ]
        for path, changed in rng.sample(changes, len(changes)):
            if found := self._schedule(moves.spliced(nests, path, 1, (changed,))):
                yield found

    def structure(self, schedule: Schedule) -> Hashable:
        """Gives the loops around the statements that run most often, without their numbers."""
        return tuple(self._outline(schedule.loops.nests if schedule.loops else ()))

    def _outline(self, nodes: tuple[Node, ...]) -> Iterator[Hashable]:
        handed = {node.statement for node in nodes if isinstance(node, Product)}
        yield from sorted(handed)
        for node in nodes:
            if isinstance(node, Loop) and (
                rows := tuple(r for r in node.rows if r[0] in self._heavy - handed)
            ):
                yield rows, node.kind, node.step > 1, node.is_jammed
                yield from self._outline(node.body)

    def plan(self, schedule: Schedule) -> LoopPlan:
        return plan_loops(self.nest, schedule, self.target)

    def holds(self, schedule: Schedule) -> bool:
        """Says whether a stored schedule is legal here."""
        with suppress(ScheduleError):
            return bool(self.plan(schedule))
        return False

    def forget(self) -> None:
        """Does nothing, since this space keeps no plans."""

    @cached_property
    def _seeds(self) -> list[Schedule]:
        grown = (self._grown(self._top, style, random.Random(0)) for style in USUAL_STYLES)
        return list(dict.fromkeys(filter(None, map(self._schedule, grown)))) or [self.as_written()]

    def _grown(self, site: Site, style: Style, rng: random.Random) -> tuple[Node, ...] | None:
        if self.nest.body.solver.is_strained:
            return None
        grower = Grower(
            self.nest.body, self.target, None if self.is_exact else self._kernel_for, style, rng
        )
        try:
            with self.nest.body.solver.bounded(ScheduleError):
                return grower.grow(site)
        except ScheduleError:
            self.rejections["no legal loop"] += 1
            return None

    def _schedule(self, nests: tuple[Node, ...] | None) -> Schedule | None:
        """Gives the schedule of a tree, with the kernels that suit its tiles, unless it is malformed."""
        if nests is None:
            return None
        try:
            loops = LoopSchedule(self._with_kernels(nests, ()), self.is_exact)
            require_well_formed(self.nest.body, loops)
        except ScheduleError:
            self.rejections["malformed"] += 1
            return None
        return Schedule((), (), self.target.threads, loops=loops)

    def _with_kernels(self, nodes: tuple[Node, ...], around: tuple[Loop, ...]) -> tuple[Node, ...]:
        for place, node in enumerate(nodes):
            own = node
            if isinstance(node, Product):
                statement = self.nest.body.named[node.statement]
                axes, sides = tile_of(statement, around)
                own = node._replace(
                    kernel=self._kernel_for(statement, axes, tile_limit(sides)) or node.kernel
                )
            elif (
                isinstance(node, Loop)
                and (body := self._with_kernels(node.body, (*around, node))) is not node.body
            ):
                own = Loop(node.rows, body, node.step, node.kind, node.unroll)
            if own != node:
                nodes = moves.spliced(nodes, (place,), 1, (own,))
        return nodes

    def _kernel_for(self, statement: Statement, axes: Axes, limit: int) -> Schedule | None:
        key, arrays = (statement, axes, limit), self.nest.body.arrays
        if key not in self._kernels:
            self._kernels[key] = None
            with suppress(WorkloadError):  # as for an operand too large for a tensor program
                core = addends_of(statement, axes)[0].core
                workload = kernel_workload(
                    core, axes, lambda e: arrays[e.array].offset(e.subscripts), limit
                )
                self._kernels[key] = self._choose_kernel(workload.program)
        return self._kernels[key]
