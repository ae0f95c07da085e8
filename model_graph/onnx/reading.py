"""Reads a whole ONNX model for compiling: all its operators, and a way to get at its weights."""

import stat
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_graph.model import ModelGraph
from model_graph.nodes import Value, is_computed_constant
from model_graph.onnx import limits
from model_graph.onnx.constants import Constants
from model_graph.onnx.failures import owning_bugs
from model_graph.onnx.graphs import read_names
from model_graph.onnx.loading import load_model
from model_graph.onnx.shapes import Shapes
from model_graph.onnx.translation import UNKNOWN_SHAPES, Translation, operator_name
from model_graph.onnx.weights import Weights
from model_graph.origins import Origin, label
from tensor_ir.errors import ArgumentError, InputError, shown
from tilewright_runtime.sizing import Sizing
from tilewright_runtime.tensors import DTYPE_BYTES, Tensor, numpy_dtype


def read_model(path: Path, dimensions: Mapping[str, int]) -> ModelGraph:
    """Reads the model in a file. `dimensions` has a number or a run-time size for each symbolic one.

    Raises InputError if the file is at fault, or if it has operators without a program, all of which
    the message lists. Raises OwnBugError if the reader is at fault.
    """
    what = str(path)
    with owning_bugs(f"reading {what}"):
        model = load_model(_read_file(path), what)
        Weights(model.graph, path.parent, what).embed_small()
        shapes = Shapes(model, dimensions, what)
        weights = Weights(model.graph, path.parent, what)  # now with those of the taken branches
        translation = Translation(model.graph, shapes, is_for_cpus=True)
        positions, names = _needed(translation, shapes, what)
        constants = Constants(translation, shapes, weights, names, what)
        reasons = {n: reason for n, reason in translation.reasons.items() if n in positions}
        reasons |= constants.reasons | _imprecise_nodes(translation, positions)
        _refuse_operators(translation.nodes, reasons, what)
        _check_tensors("input", translation.inputs, shapes, what)
        _check_tensors("output", translation.outputs, shapes, what)
        sizing = _checked_sizing(shapes, translation, what)
    return ModelGraph(
        label(path.stem),
        translation.network,
        translation.inputs,
        translation.outputs,
        partial(_elements, constants, what),
        sizing,
    )


def _checked_sizing(shapes: Shapes, translation: Translation, what: str) -> Sizing:
    """Gives the model's ranges, if some sizes in them are valid and its inputs' shapes tell them."""
    sizing = Sizing.of(
        shapes.sizing.dims, [*shapes.sizing.conditions, *translation.network.conditions]
    )
    if (point := sizing.nearest({})) is None:
        raise InputError(f"{what} needs sizes with {' and '.join(map(str, sizing.conditions))}")
    inputs = [Tensor(name, value.shape, value.dtype) for name, value in translation.inputs.items()]
    try:
        sizing.point_of(inputs, [tensor.resized(point).shape for tensor in inputs])
    except ArgumentError:
        raise InputError(
            f"the shapes of the inputs of {what} do not tell each of its dims"
        ) from None
    return sizing


def _read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not an ONNX model: it is not a regular file")
        if status.st_size > limits.FILE_BYTES:
            raise InputError(
                f"{path} has {status.st_size:,} bytes, and an ONNX file has {limits.FILE_BYTES:,} "
                "at most; save it with external weights"
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _needed(translation: Translation, shapes: Shapes, what: str) -> tuple[set[int], list[str]]:
    """Gives the positions of the nodes that must run for the outputs, and the constants they read."""
    names, positions = dict.fromkeys(translation.outputs), set[int]()
    defined = shapes.constants.union(translation.inputs)
    for number, node in reversed(list(enumerate(translation.nodes))):
        defined.update(node.output)
        if any(name in names and name not in shapes.constants for name in node.output):
            positions.add(number)
            names |= dict.fromkeys(read_names(node))
    for name in names:
        if name not in defined:
            raise InputError(f"{what} is damaged: it uses {shown(name)}, but never defines it")
    return positions, [name for name in names if name in shapes.constants]


def _imprecise_nodes(translation: Translation, positions: set[int]) -> dict[int, str]:
    """Finds the nodes that give float64 but read no tensor of it, which a kernel needs to compute so."""
    return {
        node.origin.position: "it gives float64 but reads none, so it would be computed in float32"
        for node in translation.network.nodes
        if isinstance(node.origin, Origin)
        and node.origin.position in positions
        and node.element
        and node.output.dtype == "float64"
        and not node.output.is_constant
        and not any(x.dtype == "float64" and x.literal is None for x in node.operands)
    }


def _refuse_operators(nodes: Sequence[Any], reasons: Mapping[int, str], what: str) -> None:
    """Raises one InputError that lists each operator without a program, if there is any."""
    counts = Counter((operator_name(nodes[n]), reason) for n, reason in sorted(reasons.items()))
    # Shapes are mostly unknown only because an earlier node has no program.
    causes = [entry for entry in counts if entry[1] != UNKNOWN_SHAPES] or list(counts)
    if causes:
        lines = (f"  {name} ({_nodes(counts[name, reason])}): {reason}" for name, reason in causes)
        raise InputError("\n".join([f"{what} has operators that cannot be compiled:", *lines]))


def _nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count:,} nodes"


def _check_tensors(role: str, values: Mapping[str, Value], shapes: Shapes, what: str) -> None:
    """Refuses an input or an output that no compiled model could take or give."""
    for name, value in values.items():
        about, shape = f"the {role} {shown(name)} of {what}", shapes.shape(name)
        if shape is None:
            raise InputError(f"{about} is not a tensor with a known shape")
        if is_computed_constant(value):
            raise InputError(f"{about} is a constant that cannot be computed in advance")
        if 0 in shape:
            raise InputError(f"{about} is empty, with the shape {list(shape)}")
        if (dtype := shapes.dtype(name)) not in DTYPE_BYTES:
            raise InputError(
                f"{about} has the type {dtype}; the types are {', '.join(DTYPE_BYTES)}"
            )


def _elements(constants: Constants, what: str, value: Value) -> NDArray[Any]:
    """Gives a constant's elements in row-major order, and in the dtype that kernels take it in."""
    with owning_bugs(f"reading the weights of {what}"):
        own = value.literal if value.table is None else value.table
        elements = constants.elements(value.name) if value.name else own
        return np.asarray(elements, numpy_dtype(value.dtype), order="C")
