"""Times calls that may queue work on a GPU."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch

from measure.timing import seconds_for

_ROUNDS = 5


def latencies_s(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Gives each call's median time over a few alternating rounds, after one round to warm up."""

    def finish(call: Callable[[], object]) -> None:
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    rounds = [[seconds_for(partial(finish, call)) for call in calls] for _ in range(1 + _ROUNDS)]
    return [statistics.median(own[1:]) for own in zip(*rounds, strict=True)]
