"""The measurer for a GPU.

Compiling a candidate takes a core some tenths of a second, and its trial takes the GPU milliseconds.
So the builders never wait: they compile while the GPU times, and while the search picks the next batch.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import cast

from measure.building import AnyBinary
from measure.measurer import Measurer
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.gpu import WARP_THREADS, GpuTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.trial import Roofline, Status, Trial
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.device import gpu_id

_LEAST_WARPS = 4  # one for each scheduler of a multiprocessor
_TOLERATED_SPILL_BYTES = 64  # a few spilled registers can be the price of the best tile
_LEAST_BUILDERS, _MOST_BUILDERS = 2, 32
_BUILDERS_PER_WORKER = 5  # so many yield trials about as quickly as one worker does on a CPU
_LEFT_PER_BUILDER = 2  # candidates to compile while the search picks the next batch
_GROUP_S = 0.25  # the trials of so long are stored together


def objection(binary: GpuBinary, target: GpuTarget) -> str | None:
    """Gives the reason why a candidate is not worth a trial, or None if it is.

    The reasons are that it spills many registers, or that too few of its warps fit on a multiprocessor.
    """
    for name, blocks, threads, shared_bytes, _ in binary.run:
        registers, spilled_bytes = binary.usage[name]
        if spilled_bytes > _TOLERATED_SPILL_BYTES:
            return f"{name} spills {spilled_bytes} bytes of registers"
        resident = target.resident_blocks(threads, registers, shared_bytes)
        warps = resident * threads // WARP_THREADS
        if warps < _LEAST_WARPS and blocks > resident * target.multiprocessors:
            return (
                f"{name} fits only {warps} warp(s) on a multiprocessor, with {registers} registers "
                f"and {shared_bytes:,} bytes of shared memory"
            )
    return None


class GpuMeasurer(Measurer):
    """A measurer whose children compile for this machine's GPU, and run on it."""

    build_service = "measure.gpu.building:GpuBuildService"
    run_service = "measure.gpu.running:GpuRunService"

    patience = (
        4  # since its trials come quickly, and many of them before the last has taught anything
    )

    def __init__(self, program: Program, target: BaseTarget) -> None:
        super().__init__(program, target)
        self._outstanding: dict[Schedule, None] = {}  # in the order in which they were given

    @property
    def resource(self) -> str:
        return f"gpu-{gpu_id()}"

    @property
    def width(self) -> int:
        return max(1, self._builders.count // _BUILDERS_PER_WORKER)

    @property
    def outstanding(self) -> int:
        return len(self._outstanding)

    def load(self, program: Program) -> None:
        self._outstanding = {}
        super().load(program)

    def stop(self) -> None:
        self._outstanding = {}
        super().stop()

    def begin(self, schedules: Sequence[Schedule]) -> None:
        self._outstanding |= dict.fromkeys(schedules)
        self._builders.begin(self._outstanding, self._known_code)

    def timing_batches(
        self, schedules: Sequence[Schedule], deadline: float, enough: float = math.inf
    ) -> Iterator[list[Trial]]:
        """Runs each candidate as soon as it is compiled.

        Once there is a result, it returns while the builders still have some work.
        """
        self.begin(schedules)
        may_stay = _LEFT_PER_BUILDER * self._builders.count if schedules else 0
        group: list[Trial] = []
        closes = time.monotonic() + _GROUP_S
        while self.outstanding > (may_stay if self._leaders else 0):
            latest = min(deadline, enough) if self._leaders else deadline
            ready = self._builders.next_built(self._outstanding, self._known_code, latest)
            if not (ready and (trial := self._trial_of(*ready, deadline))):
                self._drop_outstanding()
                break
            del self._outstanding[trial.schedule]
            self.remember([trial])
            group.append(trial)
            if time.monotonic() > closes:
                yield group
                group, closes = [], time.monotonic() + _GROUP_S
        if group:
            yield group

    def race(
        self, schedules: Sequence[Schedule], seconds: float, deadline: float
    ) -> dict[Schedule, list[float]]:
        self._drop_outstanding()
        return super().race(schedules, seconds, deadline)

    def roofline(self, deadline: float) -> Roofline | None:
        """Gives None, since a GPU has a different peak for each kind of unit."""
        return None

    @staticmethod
    def _builder_count() -> int:
        """Leaves one core to the search and the runner, which take turns."""
        return min(max(host_target().cores - 1, _LEAST_BUILDERS), _MOST_BUILDERS)

    def _drop_outstanding(self) -> None:
        self._outstanding = {}
        self._builders.drop()

    def _refusal(self, binary: AnyBinary) -> tuple[Status, str] | None:
        """Rejects a candidate that has an objection, but only once another has run without any.

        Some programs have no schedule that avoids every objection.
        """
        target = cast(GpuTarget, self._target)

        def objection_to(candidate: AnyBinary) -> str | None:
            return objection(cast(GpuBinary, candidate), target)

        why = objection_to(binary)
        is_avoidable = why and not all(map(objection_to, self._binaries.values()))
        return (Status.REJECTED, why) if why and is_avoidable else None
