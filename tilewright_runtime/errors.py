"""Defines the base of all of Tilewright's errors, and those that running compiled code can raise.

Each message names the cause and the way out. `tensor_ir.errors` adds the errors of compiling and
tuning, and offers these too, so that higher packages find them all in one place.
"""

import difflib
from collections.abc import Iterable

_COMPARED_CHARACTERS = 100  # of an unknown word, so that a huge one is still quick to match


class TilewrightError(Exception):
    """The base of every error that is reported to the user without a traceback."""


class InputError(TilewrightError, ValueError):
    """The request itself is wrong: exit status 2, HTTP 4xx."""


class TargetError(InputError):
    """A target is unknown, malformed, or not what this machine can run."""


class ArgumentError(InputError, TypeError):
    """A kernel was called with the wrong tensors."""


class VariableSizeError(InputError):
    """Something that takes only fixed sizes was given one that changes at run time."""


class TuningError(TilewrightError):
    """A valid request could not be carried out: exit status 1."""


def shown(value: object, width: int = 60) -> str:
    """Formats a user's value for a message, cut short so that huge input cannot flood it."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # a number of thousands of digits, or endless nesting
        return f"a huge {type(value).__name__}"
    return text if len(text) <= width else text[: width - 3] + "..."


def alternatives(word: object, known: Iterable[str]) -> str:
    """Gives the end of an "unknown X" message, like "did you mean relu? known: relu, gelu"."""
    words = list(known)
    close = difflib.get_close_matches(str(word)[:_COMPARED_CHARACTERS], words, n=1)
    guess = f"did you mean {close[0]}? " if close else ""
    return f"{guess}known: {', '.join(words) or 'none'}"
