"""The errors that Tilewright raises on purpose. Each message names the cause and the way out."""

import difflib
from collections.abc import Iterable


class TilewrightError(Exception):
    """Base of every error that is reported to the user without a traceback."""


class InputError(TilewrightError, ValueError):
    """The request itself is wrong: exit status 2, HTTP 4xx."""


class WorkloadError(InputError):
    """A workload or its program is malformed, or past a limit."""


class TargetError(InputError):
    """A target is unknown, malformed, or not what this machine can run."""


class ScheduleError(InputError):
    """A schedule is malformed, or illegal for its workload."""


class ArgumentError(InputError, TypeError):
    """A kernel was called with the wrong tensors."""


class DatabaseError(InputError):
    """The database cannot be opened, or is not one that this release can use."""


class DatabaseUnavailableError(DatabaseError):
    """The database cannot be reached just now."""


class FrozenError(DatabaseError):
    """A bundle cannot be written to."""


class TuningError(TilewrightError):
    """A valid request could not be carried out: exit status 1."""


class NoWorkerError(TuningError):
    """No worker of the fleet has the hardware."""


class ServerError(TilewrightError):
    """The server cannot be reached, or refuses for a reason other than the request's content."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def shown(value: object, width: int = 60) -> str:
    """A user's value for a message, cut short so that huge input cannot flood it."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # a number of thousands of digits, or endless nesting
        return f"a huge {type(value).__name__}"
    return text if len(text) <= width else text[: width - 3] + "..."


def alternatives(word: object, known: Iterable[str]) -> str:
    """The end of an 'unknown X' message: the likely meaning, then the legal words."""
    words = list(known)
    close = difflib.get_close_matches(str(word)[:100], words, n=1)
    guess = f"did you mean {close[0]}? " if close else ""
    return f"{guess}known: {', '.join(words) or 'none'}"
