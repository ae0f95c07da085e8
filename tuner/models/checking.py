"""Checks a compiled model against an independent evaluation of its ONNX file, on a random input.

Usually the outputs agree, and that is all. If they do not, rounding may be the only cause, since
some models amplify it from layer to layer. So each layer is then compared on the inputs that the
compiled model itself gave it, and the model is refused only if one of those comparisons fails.

Rounding can also decide the result within one layer, as in an argmax of two nearly equal scores.
An element may therefore differ by as much as it moves when the evaluation is slightly perturbed.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from model_graph.model import ModelGraph, stored_value
from model_graph.nodes import Value
from model_graph.origins import Origin, label
from tensor_ir.expression import Call, Reduce, walk
from tensor_ir.program import Program
from tilewright_runtime.errors import TuningError
from tilewright_runtime.sizes import Point, shape_at
from tilewright_runtime.sizing import Sizing
from tuner.models.evaluation import Evaluation, EvaluationError
from tuner.models.layers import Layer
from tuner.models.numpy_operators import Array
from tuner.models.samples import checked_points, draw_sample


class _Precision(NamedTuple):
    """How far rounding in one dtype may take a result."""

    model_tolerance: float  # outputs this close need no closer look; a share of the largest element
    layer_tolerance: float  # a layer that is further off is wrong; also such a share
    noise: float  # the relative size of a perturbation, which is no less than a kernel's rounding


# From the narrowest dtype to the widest. Even a float64 model has float32 attributes.
_PRECISIONS = {
    "bfloat16": _Precision(1e-2, 5e-2, 4e-3),
    "float16": _Precision(2e-3, 1e-2, 5e-4),
    "float32": _Precision(1e-4, 1e-3, 4e-6),
    "float64": _Precision(1e-7, 1e-6, 1e-14),
}
_PERTURBATIONS = 4  # each is tried with both signs, so one of the two crosses a nearby threshold
_SPREAD_MARGIN = 4  # a few perturbations do not find an element's largest move


class Runnable(Protocol):
    """What the check needs of a compiled model."""

    def run(self, feed: Mapping[str, Array], /) -> Sequence[Array]:
        """Gives the model's outputs."""

    def trace(self, feed: Mapping[str, Array], /) -> Iterable[Sequence[Array]]:
        """Yields each layer's outputs, shaped as its workload's."""


class Checked(NamedTuple):
    """What a check that has passed ran the model on, and how close the model came."""

    feed: dict[str, Array]
    error: float  # the largest, as a share of the largest element of the output that has it


def check_model(
    path: Path,
    dimensions: Mapping[str, int],
    graph: ModelGraph,
    layers: Sequence[Layer],
    model: Runnable,
    sizing: Sizing | None = None,
    precision: str = "float32",
) -> Checked:
    """Runs the model on a sample, or with a `sizing` on several, and compares it with the file.

    Raises TuningError if rounding does not explain the error, naming the first layer that differs,
    or if the file cannot be evaluated.
    """
    rounded = {o.position: n for o, n in graph.network.lowered.items() if isinstance(o, Origin)}
    evaluation, checks = Evaluation(path, precision, rounded), []
    for point in checked_points(graph, sizing or Sizing()):
        sizes = zip(dimensions, shape_at(dimensions.values(), point), strict=True)
        what = " ".join([path.name, *(f"{name}={size}" for name, size in sizes)])
        evaluation.forget_sizes()
        checks.append(_check_at(point, what, evaluation, graph, layers, model))
    return Checked(checks[-1].feed, max(check.error for check in checks))


def _check_at(
    point: Point,
    what: str,
    evaluation: Evaluation,
    graph: ModelGraph,
    layers: Sequence[Layer],
    model: Runnable,
) -> Checked:
    try:
        feed, expected = draw_sample(evaluation, graph, point)
        found = dict(zip(graph.outputs, model.run(feed), strict=True))
        pairs = list(zip(found.values(), expected, strict=True))
        tolerance = _precision(graph.outputs.values(), layers).model_tolerance
        if any(_differing(ours, theirs, tolerance).any() for ours, theirs in pairs):
            problems = _problems(evaluation, graph, layers, model, feed, found, point)
            if problem := next(problems, None):
                raise TuningError(
                    f"the program compiled for {what} does not compute what the file does: {problem}. "
                    "This is a bug in Tilewright; please report it"
                )
    except EvaluationError as error:
        raise TuningError(f"{what} cannot be checked, since NumPy fails at {error}") from None
    return Checked(feed, max(_error(ours, theirs) for ours, theirs in pairs))


def _problems(
    evaluation: Evaluation,
    graph: ModelGraph,
    layers: Sequence[Layer],
    model: Runnable,
    feed: Mapping[str, Array],
    outputs: Mapping[str, Array],
    point: Point,
) -> Iterator[str]:
    """Describes each layer that is wrong on its own inputs, and then each such output of the model."""
    known, named = dict(feed), _named_values(evaluation, graph)
    # An operator may take several layers, and the file has no name for what passes between them.
    # Such a layer is checked together with the next one that writes a named tensor.
    unchecked: dict[Value, list[Layer]] = {}
    for layer, arrays in zip(layers, model.trace(feed), strict=True):
        earlier = (one for value in layer.inputs for one in unchecked.get(stored_value(value), ()))
        together = [*{id(one): one for one in earlier}.values(), layer]
        found = {}
        for value, array in zip(layer.outputs, arrays, strict=True):
            if layout := layer.layouts.get(value):
                array = layout.restored(array)
            if alias := named.get(stored_value(value)):
                found[alias.name] = np.array(array).reshape(shape_at(alias.shape, point))
            else:
                unchecked[stored_value(value)] = together
        values = (value for one in together for value in one.inputs + one.outputs)
        precision = _precision(values, together)
        if difference := _difference(evaluation, known, found, precision):
            names = " with ".join(one.answer.task.workload.name for one in together)
            yield f"the first layer that differs is {names}, where {difference}"
        known |= found
    precision = _precision(graph.outputs.values(), layers)
    if difference := _difference(evaluation, known, outputs, precision):
        yield f"each layer is right when it runs alone, but the output {difference}"


def _named_values(evaluation: Evaluation, graph: ModelGraph) -> dict[Value, Value]:
    """Maps each stored value to the first value in the same memory that the file has a name for."""
    values = (node.output for node in reversed(graph.network.nodes))
    return {stored_value(value): value for value in values if evaluation.computes(value.name)}


def _precision(values: Iterable[Value], layers: Iterable[Layer]) -> _Precision:
    """Gives the precision of the narrowest floats that the values have or that the layers round to."""
    dtypes, layers = {value.dtype for value in values}, list(layers)
    programs = [layer.answer.task.workload.program for layer in layers]
    may_use_tf32 = any(program.numerics.tf32 for program in programs)
    if any(map(_rounds_to_integers, programs)):
        dtypes.add("float16")  # a factor that lies near a tie may be rounded the other way
    if may_use_tf32 and "float32" in dtypes:
        dtypes.add("float16")  # which has as many digits as TF32
    return _PRECISIONS[next((dtype for dtype in _PRECISIONS if dtype in dtypes), "float32")]


def _rounds_to_integers(program: Program) -> bool:
    """Says whether a program quantizes some factor by a scale that it works out itself."""
    nodes = [node for stage in program.stages for node in walk(stage.body)]
    has_extreme = any(isinstance(node, Reduce) and node.kind == "max" for node in nodes)
    return has_extreme and any(
        isinstance(n, Call) and n.function in ("int8", "int16") for n in nodes
    )


def _difference(
    evaluation: Evaluation,
    known: Mapping[str, Array],
    found: Mapping[str, Array],
    precision: _Precision,
) -> str | None:
    """Describes the first found tensor that does not follow from the known ones, if there is one."""
    expected = evaluation.run(list(found), known)
    for (name, ours), theirs in zip(found.items(), expected, strict=True):
        if ours.shape != theirs.shape:
            return f"{label(name)} has the shape {list(ours.shape)}, and not {list(theirs.shape)}"
        if not _differing(ours, theirs, precision.layer_tolerance).any():
            continue
        margin = _SPREAD_MARGIN * _spread(evaluation, known, name, theirs, precision.noise)
        if (is_wrong := _differing(ours, theirs, precision.layer_tolerance, margin)).any():
            at = tuple(np.argwhere(is_wrong)[0].tolist())
            return (
                f"{label(name)} is wrong in {is_wrong.sum():,} of {ours.size:,} elements: "
                f"at {list(at)} it is {float(ours[at]):.7g}, and not {float(theirs[at]):.7g}"
            )
    return None


def _spread(
    evaluation: Evaluation, known: Mapping[str, Array], name: str, expected: Array, noise: float
) -> Array:
    """Gives how far each element of a tensor moves when the steps towards it are perturbed."""
    spread = np.zeros(expected.shape)
    for seed in range(_PERTURBATIONS):
        for signed_noise in (noise, -noise):
            perturb = functools.partial(_perturbed, np.random.default_rng(seed), signed_noise)
            (moved,) = evaluation.run([name], known, perturb)
            spread = np.maximum(spread, _distances(moved, expected))
    return spread


def _perturbed(rng: np.random.Generator, noise: float, array: Any) -> Any:
    """Moves each float a little. Whole numbers stay, since masks and counts are exact."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f":
        return array
    with np.errstate(over="ignore"):
        moved = np.asarray(array * (1 + noise * rng.standard_normal(array.shape)), array.dtype)
    return np.where(array == np.floor(array), array, moved)


def _differing(found: Array, expected: Array, tolerance: float, margin: Any = 0) -> Array:
    """Marks the elements that are too far off. Only floats have a tolerance."""
    if found.shape != expected.shape:
        return np.ones(1, bool)
    allowed = tolerance * _largest(expected) if expected.dtype.kind == "f" else 0
    return np.asarray(_distances(found, expected) > allowed + margin)


def _distances(found: Array, expected: Array) -> Array:
    """Gives how far off each element is. Where the file's own result is NaN, any answer will do."""
    with np.errstate(all="ignore"):
        distances = np.abs(found.astype(float) - expected.astype(float))
        # Narrowing makes an overflow or an underflow of a 16-bit result count as right.
        is_right = (found == expected.astype(found.dtype)) | np.isnan(expected)
    # Integers that differ are at least 1 apart, even where float64 cannot tell them apart.
    least = 0 if expected.dtype.kind == "f" else 1
    return np.where(
        is_right, 0, np.where(np.isnan(distances), np.inf, np.maximum(distances, least))
    )


def _largest(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)].astype(float)).max(initial=0))


def _error(found: Array, expected: Array) -> float:
    return float(_distances(found, expected).max(initial=0)) / (_largest(expected) or 1)
