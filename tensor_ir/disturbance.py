"""Latencies that cannot be trusted, since other work competed for the processor."""

import math


class Disturbed(float):
    """A latency in seconds that was taken on a busy machine, and so may be far too high.

    It is a float, so it goes wherever a latency does, also to other processes. Arithmetic gives a
    plain float, and so does JSON: the database and the REST API keep a flag beside the figure.
    """

    __slots__ = ()


def is_disturbed(latency_s: float | None) -> bool:
    return isinstance(latency_s, Disturbed)


def disturbed_if(flag: bool, latency_s: float | None) -> float | None:
    """Joins a figure and the flag that was stored beside it."""
    return Disturbed(latency_s) if flag and latency_s is not None else latency_s


def best_first(latency_s: float | None) -> tuple[bool, float]:
    """A sort key that puts clean figures before disturbed ones, and the lower before the higher."""
    return is_disturbed(latency_s), latency_s or math.inf
