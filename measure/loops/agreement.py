"""Compares what a candidate left in an array with what the reference did.

A sum in another order differs by a few roundings of its terms, which may be larger than the sum itself. So
an element's error is measured against its own size plus the typical size of the array's elements.
"""

from collections.abc import Iterator

import numpy as np

from tilewright_runtime.cpu.loader import Array

TOLERANCES = {"float64": 1e-9, "float32": 1e-4}  # by the narrowest float that the nest uses
_CHUNK = 2**15  # elements, so that the temporaries stay in the cache
_SCALE_SAMPLES = 10_007


class Expected:
    """The reference's values for one array. With a tolerance of 0, only equal values agree."""

    def __init__(self, values: Array) -> None:
        self._shape, self._values = values.shape, values.reshape(-1)
        sizes = np.abs(self._values[:: len(self._values) // _SCALE_SAMPLES + 1].astype(np.float64))
        telling = sizes[np.isfinite(sizes) & (sizes > 0)]
        self._scale = float(np.median(telling)) if len(telling) else 0.0

    def mismatch(self, got: Array, tolerance: float) -> str | None:
        """Describes the first element that is wrong, or gives None."""
        tolerance = tolerance if got.dtype.kind == "f" else 0
        for start, ours, theirs in self._chunks(got.reshape(-1)):
            with np.errstate(all="ignore"):
                if (
                    np.abs(ours - theirs).max() <= tolerance * self._scale
                    if tolerance
                    else np.array_equal(ours, theirs)
                ):
                    continue
                agrees = np.isclose(
                    ours, theirs, tolerance, tolerance * self._scale, equal_nan=True
                )
            if not (agrees := agrees if got.dtype.kind == "f" else ours == theirs).all():
                first = int(np.argmin(agrees))
                place = [int(n) for n in np.unravel_index(start + first, self._shape)]
                return f"element {place} is {ours[first]}, and under Numba {theirs[first]}"
        return None

    def _chunks(self, got: Array) -> Iterator[tuple[int, Array, Array]]:
        for start in range(0, len(got), _CHUNK):
            yield start, got[start : start + _CHUNK], self._values[start : start + _CHUNK]
