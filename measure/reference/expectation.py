"""The range that each element of an output must lie in, and the verdict on a kernel's output."""

import numpy as np

from measure.reference.evaluate import Held
from measure.reference.functions import cast
from measure.reference.grids import Array, as_array
from tilewright_runtime.tensors import Tensor

_SLACK = 2  # the reference rounds too
_TELLING_PRECISION = 0.01


class Expectation:
    def __init__(self, tensor: Tensor, reference: Held) -> None:
        (value, error, _), positions = reference
        is_whole = tuple(map(len, positions)) == tensor.shape
        self._positions = None if is_whole else [as_array(selection) for selection in positions]
        with np.errstate(all="ignore"):
            tolerance = _SLACK * error
            # Rounding to the output's dtype keeps order, so it cannot move a right value outside.
            self._low = cast(value - tolerance, tensor.dtype)
            self._high = cast(value + tolerance, tensor.dtype)
            self._unknown = ~np.isfinite(error)
            self._is_nan = np.isnan(value)
            sample = (slice(None, None, value.size // 4096 | 1),)
            values, low, high = (
                a.ravel()[sample].astype(float) for a in (value, self._low, self._high)
            )
            widths = np.maximum(
                high - low, np.abs(values - low) - 1
            )  # a saturated value says little
            finite = np.abs(values[np.isfinite(values)])
            typical = finite.mean() if finite.size else 0
            telling = widths <= _TELLING_PRECISION * np.maximum(np.abs(values), typical)
        self.telling_share = float(telling.mean())  # of elements that a wrong value would fail

    def mismatch(self, output: Array) -> str | None:
        """What is wrong with the output, or None if nothing is."""
        found = output if self._positions is None else output[np.ix_(*self._positions)]
        right = (found >= self._low) & (found <= self._high)
        if not right.all():
            right |= self._unknown | (self._is_nan & np.isnan(found))
        if right.all():
            return None
        at = tuple(int(n) for n in np.argwhere(np.logical_not(right))[0])
        place = [int(self._positions[d][n]) if self._positions else n for d, n in enumerate(at)]
        return (
            f"{right.size - np.count_nonzero(right):,} of {right.size:,} checked elements are wrong; "
            f"{place} is {found[at]!s}, not between {self._low[at]!s} and {self._high[at]!s}"
        )
