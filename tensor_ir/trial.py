"""The results of measuring: trials, a target's limits, and a kernel's comparison with NumPy."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from tensor_ir.schedule import Schedule
from tensor_ir.targets.calibration import Calibration

_LEADERS = 3


class Status(StrEnum):
    """The outcome of a trial."""

    OK = "ok"
    DUPLICATE = "duplicate"  # generates the same code as an earlier trial, so it was not run
    BUILD_FAILED = "build_failed"
    REJECTED = "rejected"  # it spills registers or leaves the GPU nearly empty, so it was not run
    WRONG = "wrong"  # a wrong answer or a stray write: a bug in the generator
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"


@dataclass(frozen=True)
class Trial:
    """One candidate schedule, and what became of it when it was measured. A failure is a result too."""

    schedule: Schedule
    status: Status
    latency_s: float | None = None  # set when the status is OK
    code_key: str = ""  # digest of the generated code
    detail: str = ""


@dataclass(frozen=True)
class Roofline:
    """The measured limits of a target at one thread count."""

    float32_flops: float  # per second
    memory_bytes_per_s: float
    calibration: Calibration | None = None  # the finer figures, which the cost model uses

    def flops(self, dtype: str) -> float:
        """Gives the peak operations a second in `dtype`, taking float64 as half the rate of the others."""
        return self.float32_flops / (2 if dtype == "float64" else 1)


@dataclass(frozen=True)
class Comparison:
    """The median latencies of a kernel and of NumPy, from alternating rounds in one process."""

    kernel_s: float
    numpy_s: float


def leaders(trials: Iterable[Trial]) -> list[Trial]:
    """Gives the three fastest trials, the fastest first."""
    ran = (trial for trial in trials if trial.latency_s)
    return heapq.nsmallest(_LEADERS, ran, key=lambda trial: trial.latency_s or 0)
