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
    """Gives the latency, marked as `Disturbed` if the flag that was stored beside it is set."""
    return Disturbed(latency_s) if flag and latency_s is not None else latency_s


def best_first(latency_s: float | None) -> tuple[bool, float]:
    """Gives a sort key that puts clean latencies before disturbed ones, and then the lower first."""
    return is_disturbed(latency_s), latency_s or math.inf
