"""Notices when weights have changed, so that they are packed again."""

from collections.abc import Sequence
from typing import Any

import torch

_SAMPLE_BYTES = 64


class Watch:
    """A write through `.data` leaves a tensor's version as it was, so a few of its bytes are compared too."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._weights = [weight.detach() for weight in weights]  # so that no address is used again
        self._marks, self._samples = _marks(weights), list[memoryview]()
        for weight in self._weights:
            if weight.is_cpu and weight.numel():
                data = torch.empty(0, dtype=torch.uint8).set_(weight.untyped_storage()).numpy().data
                first, middle = (
                    weight.itemsize * (weight.storage_offset() + n)
                    for n in (0, weight.numel() // 2)
                )
                self._samples += [data[start : start + _SAMPLE_BYTES] for start in (first, middle)]
        self._sampled = b"".join(self._samples)

    def has_changed(self, weights: Sequence[Any]) -> bool:
        return _marks(weights) != self._marks or b"".join(self._samples) != self._sampled


def _marks(weights: Sequence[Any]) -> list[tuple[int, int]]:
    return [
        (weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights
    ]
