"""Reports what the reader cannot do, and keeps the model's faults apart from the reader's own."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from model_graph.nodes import UnsupportedError
from model_graph.origins import label
from tensor_ir.errors import TilewrightError


class OwnBugError(TilewrightError):
    """Tilewright failed in a way that is no fault of the model."""


class MalformedError(UnsupportedError):
    """A node breaks the specification of its operator."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"it is malformed: {cause}")


@contextmanager
def owning_bugs(activity: str) -> Iterator[None]:
    """Turns any exception that was not raised on purpose into one line that says whose bug it is."""
    try:
        yield
    except TilewrightError:
        raise
    except MemoryError:
        raise TilewrightError(f"this machine ran out of memory while {activity}") from None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise OwnBugError(
            f"a bug in Tilewright, and no fault of the model, stopped it while {activity}: "
            f"{type(error).__name__}: {first_line(error)} "
            f"({PurePath(place.filename).name}:{place.lineno}); please report it"
        ) from error


def first_line(error: Exception) -> str:
    return label(str(error).strip().partition("\n")[0])
