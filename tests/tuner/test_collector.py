"""Pausing the collector must not keep garbage for ever."""

import gc
import weakref

import pytest

from tuner import collector


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.slow
def test_garbage_that_was_aged_is_collected_in_the_end(monkeypatch):
    monkeypatch.setattr(collector, "_OBJECTS_PER_COLLECTION", 100_000)
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 0)
    with collector.collector_paused():
        garbage, kept = weakref.ref(Cycle()), [[[] for _ in range(30_000)]]
        assert not gc.isenabled()
    for _ in range(4):
        with collector.collector_paused():
            kept.append([[] for _ in range(30_000)])
    assert gc.isenabled() and garbage() is None
