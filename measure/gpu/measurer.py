"""The measurer for a GPU. What ptxas reports about a candidate can rule it out before it runs."""

from typing import cast

from measure.building import AnyBinary
from measure.measurer import Measurer
from tensor_ir.program import Program
from tensor_ir.targets.gpu import WARP_THREADS, GpuTarget
from tensor_ir.trial import Roofline, Status
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.device import gpu_id

_LEAST_WARPS = 4  # one for each scheduler of a multiprocessor


def objection(binary: GpuBinary, target: GpuTarget) -> str | None:
    """Gives the reason why a candidate is not worth a trial, or None if it is.

    The reasons are that it spills registers, or that too few of its warps fit on a multiprocessor.
    """
    for name, blocks, threads, shared_bytes, _ in binary.run:
        registers, spilled_bytes = binary.usage[name]
        if spilled_bytes:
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

    @property
    def resource(self) -> str:
        return f"gpu-{gpu_id()}"

    def load(self, program: Program) -> None:
        if program != self._program:
            self._runner.stop()  # which frees the device's memory
        super().load(program)

    def roofline(self, deadline: float) -> Roofline | None:
        """Gives None, since a GPU has a different peak for each kind of unit."""
        return None

    def _set_scale(self, deadline: float) -> None:
        """Does nothing, since a GPU's timings are not scaled by a baseline."""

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
