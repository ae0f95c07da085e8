"""The errors that Tilewright raises on purpose. Each message names the cause and the way out."""

from tilewright_runtime.errors import (
    ArgumentError,
    InputError,
    TargetError,
    TilewrightError,
    TuningError,
    VariableSizeError,
    alternatives,
    shown,
)

__all__ = [
    "ArgumentError", "DatabaseError", "DatabaseUnavailableError", "FrozenError", "InputError",
    "NoWorkerError", "ScheduleError", "ServerError", "TargetError", "TilewrightError", "TuningError",
    "VariableSizeError", "WorkloadError", "alternatives", "shown",
]  # fmt: skip


class WorkloadError(InputError):
    """A workload or its program is malformed, or past a limit."""


class ScheduleError(InputError):
    """A schedule is malformed, or illegal for its workload."""


class DatabaseError(InputError):
    """The database cannot be opened, or is not one that this release can use."""


class DatabaseUnavailableError(DatabaseError):
    """The database cannot be reached just now."""


class FrozenError(DatabaseError):
    """A bundle cannot be written to."""


class NoWorkerError(TuningError):
    """No worker of the fleet has the hardware."""


class ServerError(TilewrightError):
    """The server cannot be reached, or refuses for a reason other than the request's content."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
