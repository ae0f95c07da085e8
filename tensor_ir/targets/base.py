"""What every target offers, whatever its kind of hardware."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from tensor_ir.errors import TargetError


class BaseTarget(ABC):
    """A frozen description of one piece of hardware. It need not be present in this machine."""

    kind: ClassVar[str]  # such as "cpu"; it names the backend, and is stored with every result
    name: str  # the hardware's model name, or the preset's
    threads: int  # of the processor, that a kernel may use; 1 where it only drives a device

    @property
    @abstractmethod
    def key(self) -> str:
        """A digest that identifies the hardware. Results are stored by this and by `threads`."""

    @property
    @abstractmethod
    def isa(self) -> str:
        """The usual name of its instruction set, such as AVX2 or sm_90."""

    @property
    def design(self) -> str:
        """The name that all hardware with the same kind of core has in common."""
        return self.name

    @property
    @abstractmethod
    def coordinates(self) -> list[float]:
        """A point that lies close to those of targets which want similar schedules."""

    @property
    @abstractmethod
    def last_cache_bytes(self) -> int:
        """The size of the cache that lies nearest to memory."""

    @abstractmethod
    def runs_on(self, machine: Self, /) -> bool:
        """Says whether code for this target can run on that hardware, at whatever speed."""

    @abstractmethod
    def measured_on(self, hardware: Self) -> Self | None:
        """Gives the target that timings from `hardware` are stored under, if they count for this one."""

    @abstractmethod
    def facts(self) -> dict[str, str]:
        """Describes the hardware for people, as the rows of a table."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Gives the description that is stored and served. It includes `kind`, and `key` as `id`."""

    @classmethod
    @abstractmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        """Reads what `to_json` gave, and raises TargetError for anything else."""

    def with_threads(self, threads: object) -> Self:
        """Applies a caller's `threads` option, which is None if it was left out."""
        if threads is not None:
            raise TargetError(f"threads is for CPU targets; leave it out for {self.name}")
        return self

    def preferring_threads(self, threads: int) -> Self:
        """Sets the threads where the hardware has that choice, and changes nothing elsewhere."""
        return self

    def using_all_cores(self) -> Self:
        """Gives the same hardware with no limit on its threads."""
        return self
