"""Draws an input that a model accepts, and evaluates the model on it.

A file does not say which numbers its inputs may hold. So the widest ranges come first, and narrower
ones follow if the model fails on those or gives something that is not finite.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from model_graph.model import ModelGraph
from tilewright_runtime.sizes import Point, shape_at
from tilewright_runtime.sizing import Sizing
from tuner.models.evaluation import Evaluation, EvaluationError
from tuner.models.numpy_operators import Array

_POSITIVE_RANGE = (0.3, 1)  # suits a logarithm, a root, a divisor and a probability
_SHARE_OF_ONES = 0.75  # in a mask
_CHECKED_SIZES = (7, 67)  # above a main dim's least; the second lies past a lookup's pieces
_PIXEL_LEVELS = 128  # as many as both int8 and uint8 hold


class Sample(NamedTuple):
    """An input of a model, and the outputs that its file gives for it."""

    feed: dict[str, Array]
    outputs: list[Array]


def checked_points(graph: ModelGraph, sizing: Sizing) -> list[dict[str, int]]:
    """Gives the run-time sizes at which a model is checked: the least, and some that fill no tile."""
    if not sizing:
        return [{}]
    main, wanted = graph.main_dim(), [{dim.name: dim.least for dim in sizing.dims}]
    for size in _CHECKED_SIZES:
        others = {dim.name: dim.least + 1 + number for number, dim in enumerate(sizing.dims)}
        wanted.append(others | {main.name: size + main.least - 1})
    return list(sizing.valid(wanted))


def draw_sample(evaluation: Evaluation, graph: ModelGraph, point: Point) -> Sample:
    """Gives a sample whose outputs are finite, or else the one with the fewest that are not.

    Raises EvaluationError if the model fails on every input that is tried.
    """
    samples: list[Sample] = []
    failures: list[EvaluationError] = []
    for feed in _feeds(evaluation, graph, point):
        try:
            samples.append(Sample(feed, evaluation.run(list(graph.outputs), feed)))
        except EvaluationError as error:
            failures.append(error)
            continue
        if not _count_not_finite(samples[-1]):
            break
    if not samples:
        raise failures[0]
    return min(samples, key=_count_not_finite)


def _count_not_finite(sample: Sample) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(output))) for output in sample.outputs)


def _feeds(evaluation: Evaluation, graph: ModelGraph, point: Point) -> Iterator[dict[str, Array]]:
    """Yields inputs, with ever narrower ranges. They are the same on each compile."""
    rng, table_sizes = np.random.default_rng(0), evaluation.table_sizes()
    dtypes = {name: evaluation.input_dtype(name) for name in graph.inputs}

    def draw(name: str, is_signed: bool, integer: int | None) -> Array:
        shape, dtype = shape_at(graph.inputs[name].shape, point), dtypes[name]
        if "float" in dtype.name:
            floats = (
                rng.standard_normal(shape) if is_signed else rng.uniform(*_POSITIVE_RANGE, shape)
            )
            return np.asarray(floats, dtype)
        if integer is not None:
            return np.full(shape, integer, dtype)
        return np.asarray(_integers(rng, shape, dtype, table_sizes.get(name)), dtype)

    yield {name: draw(name, True, None) for name in dtypes}
    yield {name: draw(name, False, None) for name in dtypes}
    if any("float" not in dtype.name for dtype in dtypes.values()):
        for integer in (1, 0):  # 1 is always a valid divisor, and 0 always a valid index
            yield {name: draw(name, False, integer) for name in dtypes}


def _integers(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any], rows: int | None
) -> Any:
    """Draws ids into a table of that many rows, or else pixels if the dtype has 8 bits, or a mask."""
    if dtype.kind != "b" and rows:
        return rng.integers(0, min(rows, np.iinfo(dtype).max), shape)
    if dtype.name in ("int8", "uint8"):
        return rng.integers(0, _PIXEL_LEVELS, shape)
    mask = np.asarray(rng.random(shape) < _SHARE_OF_ONES)
    if shape:
        mask[..., :1] = True  # attention over no token at all has no defined result
    return mask
