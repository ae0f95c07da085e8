"""What became of one measured candidate. A failure is a result too."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from tensor_ir.schedule import Schedule


class Status(StrEnum):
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

    def flops(self, dtype: str) -> float:
        return self.float32_flops / (2 if dtype == "float64" else 1)


@dataclass(frozen=True)
class Comparison:
    """Median latencies from alternating rounds in one process."""

    kernel_s: float
    numpy_s: float


def leaders(trials: Iterable[Trial]) -> list[Trial]:
    """The fastest three, in order."""
    ran = (trial for trial in trials if trial.latency_s)
    return heapq.nsmallest(3, ran, key=lambda trial: trial.latency_s or 0)
