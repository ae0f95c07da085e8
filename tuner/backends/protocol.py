"""What a backend is: everything that the tuner needs to know about one kind of hardware."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from cost_model.conditions import Conditions
from cost_model.features import Features
from measure.building import AnyBinary
from measure.measurer import Measurer
from search_space.rules import AnyRules
from search_space.space import ScheduleSpace
from tensor_ir.plan.nest import BasePlan
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import TargetKind
from tensor_ir.trial import Roofline
from tilewright_runtime.model.linker import Linker
from tuner import exemplars
from tuner.answer import Answer
from tuner.exemplars import Winner
from tuner.kernels import Kernel

if TYPE_CHECKING:  # Dask is an optional dependency
    from measure.fleet.joining import Cluster

_TargetT = TypeVar("_TargetT", bound=BaseTarget)
_PlanT = TypeVar("_PlanT", bound=BasePlan, contravariant=True)


class Backend(Protocol[_TargetT, _PlanT]):
    """Planning, searching, predicting, running and timing for one kind of hardware.

    A backend has no state. Its methods are only ever given targets and plans of its own kind.
    """

    kind: TargetKind  # its targets, and how a schedule is planned for one
    rules: type[AnyRules]  # how the space draws and changes its nests
    lookup_effort: int  # candidates that a prediction considers for a lone nest, with no head start
    races_numpy: bool  # whether its measurer can time NumPy beside a kernel
    searches_in_models: bool  # whether a model's candidates are timed inside it, and not alone

    def channel_blocks(self, target: _TargetT) -> list[int]:
        """Gives the sizes of block in which tuning tries an image's channels."""

    def exemplars(
        self, program: Program, space: ScheduleSpace, conditions: Conditions
    ) -> list[Schedule]:
        """Gives legal schedules for a program, from the shipped winners of others."""
        return exemplars.exemplars(program, space)

    def exemplars_file(self, winners: Iterable[Winner]) -> bytes:
        """Writes winners as the file that `exemplars` reads."""
        return exemplars.exemplars_file(winners)

    def features(self, plan: _PlanT, conditions: Conditions) -> Features:
        """Gives the analytical estimate of a plan's latency, and the cost model's features."""

    def feature_names(self, plan: _PlanT) -> list[str]:
        """Names those features. Every plan has the same ones."""

    def estimate_report(self, plan: _PlanT) -> dict[str, Any]:
        """Explains the estimate, with at least `latency_s`, `bytes_into` and `limits`."""

    def roofline_report(
        self, plan: _PlanT, latency_s: float | None, roofline: Roofline
    ) -> dict[str, Any] | None:
        """Places a plan on the measured roofline, or gives None if the hardware has no single one."""

    def passes(self, plan: _PlanT) -> dict[str, Callable[[], str]]:
        """Gives, by name, the functions that print each pass from a plan to machine code."""

    def kernel(self, answer: Answer) -> Kernel:
        """Gives a kernel that builds and loads the answer's schedule when it is first called."""

    def binary(self, plan: _PlanT) -> AnyBinary:
        """Compiles a plan into plain data, on any machine."""

    def linker(self, target: _TargetT) -> Linker[Any, Any]:
        """Gives what joins binaries into a whole model, or raises TargetError if they cannot run here."""

    def measurer(self, program: Program, target: _TargetT) -> Measurer:
        """Gives what builds, checks and times candidates on this machine."""

    def tuning_hardware(self) -> _TargetT:
        """Describes this machine's hardware, or raises TargetError if nothing can be tuned on it."""

    def require_tunable(self, target: _TargetT) -> None:
        """Raises TargetError unless this machine's timings may be stored for the target."""

    def run_workers(self, cluster: "Cluster") -> None:
        """Offers this machine's hardware to a cluster, until the process ends."""
