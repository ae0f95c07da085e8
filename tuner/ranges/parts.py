"""Cuts a range into parts along the dim that matters most."""

import bisect
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tensor_ir.graph import build_graph
from tensor_ir.workload import Workload
from tilewright_runtime.sizes import Dim

# The sizes at which parts end. A lookup has fewer, since each is a search and a compile.
TUNED_ENDS, PREDICTED_ENDS = (1, 3, 8, 64), (1, 64)
_LEAST_GROWTH = 2  # from the end of one part to that of the next
_UNEXPECTED_SHARE = 0.08  # of the effort, for a part in which no size is expected
_SINGLE_SIZE_SHARE = 0.5  # of the usual effort, for a part of one size


class Part(NamedTuple):
    """A part is a narrower range of one dim, and the share of the tuning that it deserves."""

    dim: Dim
    share: float


def typical_value(dim: Dim, expected: Sequence[int]) -> int:
    """Gives the median of the expected values in a dim's range, or else its middle by ratio."""
    inside = [value for value in expected if dim.least <= value <= dim.most]
    return statistics.median_high(inside or [math.isqrt(max(dim.least, 1) * dim.most)])


def expected_values(workload: Workload, dim: Dim) -> Sequence[int]:
    """Gives the values that the user expects of a dim with a canonical id. There may be none."""
    return workload.expected.get(workload.labels.tensor(dim.name), ())


def parts_of(workload: Workload, ends: Sequence[int]) -> list[Part]:
    """Cuts a workload's main dim, which has its canonical id in the parts."""
    dim = workload.program.sizing.main_dim(build_graph(workload.program).sized_flops)
    return cut(dim, ends, expected_values(workload, dim))


def cut(dim: Dim, ends: Sequence[int], expected: Sequence[int] = ()) -> list[Part]:
    """Cuts a dim at these ends, or else where its `expected` values, which are sorted, mostly lie."""
    if expected:
        ends = sorted({1, statistics.median_high(expected), expected[-1]})
    kept = [dim.most]
    for end in reversed(ends):
        if max(dim.least, 1) <= end <= kept[0] / _LEAST_GROWTH:
            kept.insert(0, end)
    starts = [dim.least, *(end + 1 for end in kept[:-1])]
    dims = [Dim(dim.name, first, last) for first, last in zip(starts, kept, strict=True)]
    weights = [_weight(own, expected) for own in dims]
    return [Part(own, weight / sum(weights)) for own, weight in zip(dims, weights, strict=True)]


def _weight(dim: Dim, expected: Sequence[int]) -> float:
    if not expected:
        return _SINGLE_SIZE_SHARE if dim.least == dim.most else 1
    count = bisect.bisect_right(expected, dim.most) - bisect.bisect_left(expected, dim.least)
    return max(count / len(expected), _UNEXPECTED_SHARE)
