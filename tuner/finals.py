"""Judges the finals: which finalist won, what its latency is, and whether it is to be stored.

In a race the finalists take turns for several rounds, so `rounds` maps each finalist to its latency
in each round. The incumbent is the schedule that is stored as the best so far.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import TypeVar

from db.results import Best
from tensor_ir.disturbance import Disturbed, is_disturbed
from tensor_ir.schedule import Schedule

C = TypeVar("C")

_NOISE = 0.02  # a challenger must beat the incumbent by more than this share
_ROUNDS_WON = 0.65  # and in at least this share of the rounds
_CLEAN_ROUNDS = 1 / 3  # a latency is trusted if this share of its rounds was undisturbed
_REFUTED = 3.0  # a stored latency so many times a fresh one was disturbed, though it bears no mark


def ranking(rounds: Mapping[C, Sequence[float]]) -> list[C]:
    """Sorts the finalists, fastest first. A latency counts relative to its round, to cancel drift."""
    typical: list[float] = [
        statistics.median(latencies) for latencies in zip(*rounds.values(), strict=True)
    ]

    def standing(finalist: C) -> float:
        return statistics.median(
            [own / usual for own, usual in zip(rounds[finalist], typical, strict=True)]
        )

    return sorted(rounds, key=standing)


def winner(rounds: Mapping[C, Sequence[float]], incumbent: C | None) -> C:
    """Gives the fastest finalist if it beat the incumbent clearly, and otherwise the incumbent."""
    leader = ranking(rounds)[0]
    if incumbent is None or incumbent not in rounds:
        return leader
    ratios = [new / old for new, old in zip(rounds[leader], rounds[incumbent], strict=True)]
    is_steady = sum(ratio < 1 for ratio in ratios) >= _ROUNDS_WON * len(ratios)
    return leader if is_steady and statistics.median(ratios) < 1 - _NOISE else incumbent


def latency_of(rounds: Sequence[float]) -> float:
    """Gives the median of a finalist's undisturbed rounds.

    With too few of those, it gives the least figure, marked as disturbed.
    """
    clean = [latency_s for latency_s in rounds if not is_disturbed(latency_s)]
    if len(clean) >= _CLEAN_ROUNDS * len(rounds):
        return statistics.median(clean)
    return Disturbed(min(rounds))


def is_clean(rounds: Mapping[C, Sequence[float]], incumbent: C | None) -> bool:
    """Tells whether the leader, and the incumbent that it must beat, both have a latency to trust."""
    deciding = [one for one in (ranking(rounds)[0], incumbent) if one is not None and one in rounds]
    return not any(is_disturbed(latency_of(rounds[one])) for one in deciding)


def successor(rounds: Mapping[Schedule, Sequence[float]], stored: Best | None) -> Best | None:
    """Gives what to store in place of `stored`, or None if that stands.

    A clean timing always replaces a disturbed one, and a disturbed race never replaces a clean one.
    """
    incumbent = stored.schedule if stored else None
    chosen = winner(rounds, incumbent)
    fresh = Best(chosen, latency_of(rounds[chosen]))
    if stored is None or stored.is_stale:
        return fresh
    if is_disturbed(stored.latency_s):
        is_closer = not is_disturbed(fresh.latency_s) or fresh.latency_s < stored.latency_s
        return fresh if is_closer else None
    if chosen == incumbent:
        is_refuted = stored.latency_s > _REFUTED * fresh.latency_s
        return fresh if is_refuted and not is_disturbed(fresh.latency_s) else None
    old_rounds = rounds.get(stored.schedule)
    is_faster = old_rounds is None or fresh.latency_s < latency_of(old_rounds)
    return fresh if is_faster and is_clean(rounds, incumbent) else None
