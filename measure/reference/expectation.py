"""Works out the range that each element of an output must lie in, and judges a kernel's output."""

import numpy as np

from measure.reference.evaluate import Held
from measure.reference.functions import cast
from measure.reference.grids import Array, as_array
from tilewright_runtime.tensors import Tensor

_SLACK = 2  # a tolerance is this many times the error bound, since the reference rounds too
_TELLING_PRECISION = 0.01  # a range is telling if it is no wider than this share of a usual value
_SAMPLED_ELEMENTS = 4096  # about this many are looked at to find the share that is telling


def _ends(value: Array, tolerance: Array, dtype: str) -> tuple[Array, Array]:
    """Gives the least and the greatest element of `dtype` that a value within tolerance can become."""
    if dtype == "bool":
        size = np.abs(value)
        return cast(np.maximum(size - tolerance, 0), dtype), cast(size + tolerance, dtype)
    # Rounding to any other dtype keeps order, so it cannot move a right value outside.
    return cast(value - tolerance, dtype), cast(value + tolerance, dtype)


class Expectation:
    """An expectation is the range of values that a correct kernel may give for each checked element.

    The range runs from `low` to `high`, except where any value will do (`is_unknown`) or NaN is
    expected (`is_nan`). `telling_share` is the share of the ranges that are narrow enough to catch
    a wrong value.
    """

    def __init__(self, tensor: Tensor, reference: Held) -> None:
        (value, error, _), positions = reference
        self._shape = tensor.shape
        is_whole = tuple(map(len, positions)) == tensor.shape
        self._positions = None if is_whole else [as_array(selection) for selection in positions]
        with np.errstate(all="ignore"):
            tolerance = _SLACK * error
            self.low, self.high = _ends(value, tolerance, tensor.dtype)
            self.is_unknown = ~np.isfinite(error)
            self.is_nan = np.isnan(value)
            sample = (slice(None, None, value.size // _SAMPLED_ELEMENTS | 1),)  # an odd step
            values, low, high = (
                a.ravel()[sample].astype(float) for a in (value, self.low, self.high)
            )
            # A value that saturates lies far outside its range, and says little.
            widths = np.maximum(high - low, np.abs(values - low) - 1)
            finite = np.abs(values[np.isfinite(values)])
            typical = finite.mean() if finite.size else 0
            telling = widths <= _TELLING_PRECISION * np.maximum(np.abs(values), typical)
        self.telling_share = float(telling.mean())

    def flat_places(self) -> Array:
        """Gives the place of each checked element in the flattened output."""
        if self._positions is None:
            return np.arange(self.low.size, dtype=np.int64)
        places = np.zeros((), np.int64)
        for extent, positions in zip(self._shape, self._positions, strict=True):
            places = np.add.outer(places * extent, positions)
        return places.ravel()

    def mismatch(self, output: Array) -> str | None:
        """Says what is wrong with a kernel's output, or gives None if nothing is."""
        found = output if self._positions is None else output[np.ix_(*self._positions)]
        right = (found >= self.low) & (found <= self.high)
        if not right.all():
            right |= self.is_unknown | (self.is_nan & np.isnan(found))
        if right.all():
            return None
        at = tuple(int(n) for n in np.argwhere(np.logical_not(right))[0])
        place = [int(self._positions[d][n]) if self._positions else n for d, n in enumerate(at)]
        return (
            f"{right.size - np.count_nonzero(right):,} of {right.size:,} checked elements are wrong; "
            f"{place} is {found[at]!s}, not between {self.low[at]!s} and {self.high[at]!s}"
        )
