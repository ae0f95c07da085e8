"""Makes up inputs for a model that is only to be timed."""

from typing import Any

import numpy as np

from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.model.running import Model


def plain_feed(model: Model) -> dict[str, Any]:
    """Gives inputs of ones, which suit a mask, or of zeros if a table is too small for the index 1.

    A model with ranges gets its largest sizes.
    """
    tensors = (tensor.resized(model.manifest.sizing.largest) for tensor in model.inputs)
    feed = {tensor.name: np.ones(tensor.shape, tensor.array_dtype) for tensor in tensors}
    try:
        model.run(feed)
    except ArgumentError:
        return {name: np.zeros_like(array) for name, array in feed.items()}
    return feed
