"""Chooses which schedule serves which sizes, from their timings at a few of those sizes."""

import bisect
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from tilewright_runtime.sizes import Dim

_C = TypeVar("_C", bound=Hashable)  # a candidate
_MOST_RUNS = 4
_RUN_COST = (
    0.01  # a further run must gain so much of the mean latency, or it is only noise and code
)
_UNEXPECTED_WEIGHT = 0.1  # of all the sizes together that are not expected


def timed_sizes(dim: Dim, count: int) -> list[int]:
    """Spreads about `count` values over a dim's range by equal ratios. Few of them fill whole tiles."""
    first = max(dim.least, 1)
    ratio = (dim.most / first) ** (1 / max(count - 1, 1))
    inner = (round(first * ratio**step) for step in range(1, count - 1))
    return sorted({first, dim.most, *(min(n + (n % 8 == 0), dim.most) for n in inner)})


def weights_of(sizes: Sequence[int], expected: Sequence[int]) -> list[float]:
    """Weighs each size by how many of the expected values lie nearest to it. The weights add up to 1."""
    borders = [math.sqrt(low * high) for low, high in itertools.pairwise(sizes)]
    weights = [(_UNEXPECTED_WEIGHT if expected else 1) / len(sizes)] * len(sizes)
    for value in expected:
        weights[bisect.bisect(borders, value)] += (1 - _UNEXPECTED_WEIGHT) / len(expected)
    return weights


def best_cover(
    sizes: Sequence[int], weights: Sequence[float], latencies_s: Sequence[Mapping[_C, float]]
) -> tuple[float, list[tuple[int, _C]]]:
    """Gives the least weighted sum of log latencies, and the runs of sizes that reach it.

    `latencies_s` has the candidates that were timed at each size. A run is its last size and its
    candidate, and ends half-way to the next timed size. Without a cover, the sum is infinite.
    """
    # For a candidate and a count of runs: the best cover so far that ends in that candidate.
    covers: dict[tuple[_C | None, int], tuple[float, list[_C]]] = {(None, 0): (0.0, [])}
    for weight, timed in zip(weights, latencies_s, strict=True):
        longer: dict[tuple[_C | None, int], tuple[float, list[_C]]] = {}
        for (last, runs), (cost, chosen) in covers.items():
            for candidate, latency_s in timed.items():
                is_new = candidate != last
                key = candidate, runs + is_new
                total = cost + weight * math.log(latency_s) + _RUN_COST * is_new
                if key[1] <= _MOST_RUNS and (key not in longer or total < longer[key][0]):
                    longer[key] = total, [*chosen, candidate]
        covers = longer
    if not covers:
        return math.inf, []
    cost, chosen = min(covers.values(), key=lambda cover: cover[0])
    ends = [math.isqrt(low * high) for low, high in itertools.pairwise(sizes)] + [sizes[-1]]
    nexts = [*chosen[1:], None]
    return cost, [(end, c) for end, c, after in zip(ends, chosen, nexts, strict=True) if c != after]
