"""Captures a CUDA graph in which independent pieces of work are branches that run side by side."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright_runtime.gpu.device import import_cupy

Queue = Callable[[int], None]  # it queues some work on the stream that has the given handle


def captured_graph(waves: Sequence[Sequence[Queue]]) -> Any:
    """Gives a CuPy graph for the current device, in which each wave starts when the one before has ended.

    A capture turns the events between its streams into edges, so a replay does not pay for them.
    """
    cuda = import_cupy().cuda
    width = max(map(len, waves), default=1)
    main, *sides = (cuda.Stream(non_blocking=True) for _ in range(width))
    event = cuda.Event(disable_timing=True)

    def follow(later: Any, earlier: Any) -> None:
        event.record(earlier)
        cuda.runtime.streamWaitEvent(later.ptr, event.ptr)

    main.begin_capture()
    try:
        for wave in waves:
            branches = sides[: len(wave) - 1]
            for side in branches:
                follow(side, main)
            try:
                for queue, stream in zip(wave, (main, *branches), strict=True):
                    queue(stream.ptr)
            finally:  # a capture cannot end with a loose branch, and that error would hide this one
                for side in branches:
                    follow(main, side)
    finally:
        graph = main.end_capture()
    return graph
