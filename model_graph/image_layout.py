"""The orders in which an image can lie in memory, other than with its channels first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensor_ir.index import Index
from tensor_ir.ops.operands import At, channels_first, channels_last


@dataclass(frozen=True)
class ImageLayout:
    """An image layout keeps a pixel's channels side by side, either all of them or a block at a time.

    The element `n, c, y, x` lies at `n, y, x, c`, or with blocks of 16 at `n, c // 16, y, x, c % 16`.
    """

    block: int | None = None  # it divides the image's channels

    def shape(self, sizes: Sequence[int]) -> list[int]:
        """Gives the shape in memory of an image that has these sizes."""
        if not self.block:
            return channels_last(sizes)
        return [sizes[0], sizes[1] // self.block, *sizes[2:], self.block]

    def place(self, at: At) -> list[Index]:
        """Gives the place in memory of the image's element `at`."""
        if not self.block:
            return channels_last(at)
        return [at[0], at[1] // self.block, *at[2:], at[1] % self.block]

    def element(self, place: At) -> list[Index]:
        """Gives the image's element that lies at a place in memory."""
        if not self.block:
            return channels_first(place)
        return [place[0], self.block * place[1] + place[-1], *place[2:-1]]

    def arranged(self, image: NDArray[Any]) -> NDArray[Any]:
        """Gives an image that has its channels first in this layout."""
        batch, channels, *sides = image.shape
        blocks = image.reshape(batch, -1, self.block or channels, *sides)
        return np.moveaxis(blocks, 2, -1).reshape(self.shape(image.shape))

    def restored(self, array: NDArray[Any]) -> NDArray[Any]:
        """Gives an image that is in this layout with its channels first."""
        if not self.block:
            return np.moveaxis(array, -1, 1)
        return np.moveaxis(array, -1, 2).reshape(len(array), -1, *array.shape[2:-1])


CHANNELS_LAST = ImageLayout()
