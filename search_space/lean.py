"""What the spaces of all hardware share: they leave out schedules that waste memory."""

from abc import ABC, abstractmethod

from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph
from tensor_ir.plan.nest import BasePlan
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import MIB
from tilewright_runtime.caching import cached_property

_FREE_SCRATCH_BYTES = 48 * MIB


class LeanSpace(ABC):
    graph: Graph  # under the rewrites that always pay
    rewrite_choices: list[tuple[str, ...]]

    @abstractmethod
    def plan(self, schedule: Schedule) -> BasePlan: ...

    @abstractmethod
    def _all_seeds(self) -> list[Schedule]: ...

    @abstractmethod
    def forget(self) -> None:
        """Frees its caches, which hold tens of megabytes after a search."""

    def seeds(self) -> list[Schedule]:
        return [seed for seed in self._seeds if self._lean(seed)]

    def holds(self, schedule: Schedule) -> bool:
        """Whether a stored schedule can be planned and changed here."""
        try:
            return schedule.rewrites in self.rewrite_choices and bool(self.plan(schedule))
        except ScheduleError:
            return False

    @cached_property
    def _seeds(self) -> list[Schedule]:
        return self._all_seeds()

    @cached_property
    def _scratch_limit_bytes(self) -> int:
        """Scratch that outgrows the caches and the tensors themselves must be unavoidable."""
        leanest = min(self.plan(seed).scratch_bytes for seed in self._seeds)
        tensors = sum(tensor.size_bytes for tensor in self.graph.inputs + self.graph.outputs)
        return max(_FREE_SCRATCH_BYTES, tensors, 2 * leanest)

    def _lean(self, schedule: Schedule | None) -> Schedule | None:
        fits = schedule and self.plan(schedule).scratch_bytes <= self._scratch_limit_bytes
        return schedule if fits else None
