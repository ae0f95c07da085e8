"""Times GPU work between two events.

The cache policy is warm, as on a CPU: calls follow one another on the same tensors, so what fits in
L2 stays there. Short calls are replayed from a CUDA graph, which keeps the host's launch cost out.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from tilewright_runtime.gpu.device import import_cupy

_SAMPLE_S, _MAX_REPEATS = 200e-6, 100
_LONG_S = 1e-3  # beside a call this long, the host's launch cost is under one percent


class Stopwatch:
    """Times one call. `queue` puts that call on `stream`, and must not allocate or wait."""

    def __init__(self, queue: Callable[[], object], stream: Any) -> None:
        self._cuda, self._stream, self._queue = import_cupy().cuda, stream, queue
        self._events = self._cuda.Event(), self._cuda.Event()
        self._graph: Any = None
        self._repeats = 1

    def single_call_s(self) -> float:
        """Makes one call and waits for it. Its time includes the host's launch cost."""
        return self._between_events_s(self._queue)

    def sample_s(self) -> float:
        """Measures the latency of one call. Short calls are repeated, and their mean is given."""
        if self._graph is None:
            if (call_s := self.single_call_s()) > _LONG_S:
                return call_s
            self._repeats = min(math.ceil(_SAMPLE_S / max(call_s, 1e-7)), _MAX_REPEATS)
            self._stream.begin_capture()
            for _ in range(self._repeats):
                self._queue()
            self._graph = self._stream.end_capture()
        self._replay()  # so that the GPU is still busy when the first event is recorded
        return self._between_events_s(self._replay) / self._repeats

    def _replay(self) -> None:
        self._graph.launch(self._stream)

    def _between_events_s(self, queue: Callable[[], object]) -> float:
        start, stop = self._events
        start.record(self._stream)
        queue()
        stop.record(self._stream)
        stop.synchronize()
        return float(self._cuda.get_elapsed_time(start, stop)) / 1e3


def race(stopwatches: Sequence[Stopwatch], seconds: float) -> list[list[float]]:
    """Gives each stopwatch's latency in each round. They alternate, so drift hits all alike."""
    end = time.perf_counter() + seconds
    rounds: list[list[float]] = [[] for _ in stopwatches]
    while not rounds[0] or time.perf_counter() < end:
        for stopwatch, latencies in zip(stopwatches, rounds, strict=True):
            latencies.append(stopwatch.sample_s())
    return rounds
