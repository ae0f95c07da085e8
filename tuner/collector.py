"""Keeps Python's cycle collector out of the search's way.

Scoring candidates makes hundreds of thousands of small objects and hardly any cycles. Collecting
meanwhile costs a third more, and afterwards the collector would walk them once for each generation.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 20_000  # fewer are left to the collector as usual
_OBJECTS_PER_COLLECTION = 2_000_000

_aged_objects = 0  # since the last full collection that this module made


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the collector off for a block, and spares it the objects that the block has made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _age_new_objects()
            gc.enable()


def _age_new_objects() -> None:
    """Moves many new objects to the oldest generation at no cost, by freezing and thawing them.

    Python does not count those towards its next full collection, so one is made here now and then.
    """
    global _aged_objects
    new_objects = gc.get_count()[0]
    if new_objects < _MANY_OBJECTS or gc.get_freeze_count():  # what others froze must stay frozen
        return
    _aged_objects += new_objects
    if _aged_objects > _OBJECTS_PER_COLLECTION:
        _aged_objects = 0
        gc.collect()
    else:
        gc.freeze()
        gc.unfreeze()
