"""Measures what a lower precision has cost a model, against its file in float32."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from model_graph.model import ModelGraph
from tilewright_runtime.errors import ArgumentError, InputError, shown
from tilewright_runtime.model import Model
from tilewright_runtime.model.manifest import Accuracy
from tilewright_runtime.tensors import Tensor
from tuner.models.evaluation import Evaluation, EvaluationError
from tuner.models.layers import Layer


def check_sample(graph: ModelGraph, sample: Mapping[str, Any]) -> None:
    """Raises InputError unless a sample has just the model's inputs, with their dtypes and shapes."""
    if not isinstance(sample, Mapping) or sample.keys() != graph.inputs.keys():
        given = ", ".join(map(str, sample)) if isinstance(sample, Mapping) else shown(sample)
        raise InputError(f"the sample must have the inputs {', '.join(graph.inputs)}, not {given}")
    tensors = [Tensor(name, value.shape, value.dtype) for name, value in graph.inputs.items()]
    try:
        arrays = [np.asarray(sample[tensor.name]) for tensor in tensors]
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the sample's inputs must be arrays: {error}") from None
    try:
        point = (
            graph.sizing.point_of(tensors, [array.shape for array in arrays])
            if graph.sizing
            else {}
        )
    except ArgumentError as error:
        raise InputError(f"the sample does not fit the model: {error}") from None
    for tensor, array in zip((tensor.resized(point) for tensor in tensors), arrays, strict=True):
        if (array.dtype, array.shape) != (tensor.array_dtype, tensor.shape):
            raise InputError(
                f"the sample's {tensor.name} must be {tensor.dtype}{list(tensor.shape)}, "
                f"not {array.dtype}{list(array.shape)}"
            )


def measure_accuracy(
    path: Path,
    model: Model,
    layers: Sequence[Layer],
    precision: str,
    feed: Mapping[str, Any],
    is_given: bool,
) -> Accuracy:
    """Runs the model and its file on one input, which the user gave if it `is_given`."""
    found = model.run(feed)
    arrays = {
        tensor.name: np.asarray(feed[tensor.name], tensor.array_dtype) for tensor in model.inputs
    }
    try:
        expected = Evaluation(path).run([tensor.name for tensor in model.outputs], arrays)
    except EvaluationError as error:
        raise InputError(f"{path.name} cannot be evaluated on the sample: {error}") from None
    errors = tuple(map(_relative_error, found, expected))
    used = {name for layer in layers for name in layer.answer.plan.instructions}
    return Accuracy(precision, tuple(sorted(used)), is_given, errors)


def _relative_error(found: Any, expected: Any) -> float:
    """Gives the length of the difference as a share of that of the expected elements which are finite."""
    ours, theirs = (np.asarray(each, np.float64).ravel() for each in (found, expected))
    is_finite = np.isfinite(theirs)
    distance, length = (np.linalg.norm(each[is_finite]) for each in (ours - theirs, theirs))
    return float(distance / (length or 1))
