"""Compiles an ONNX file. It stands apart from `compiling`, which works where ONNX is not installed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from model_graph.model import LOW_PRECISIONS
from model_graph.onnx.reading import read_model
from tensor_ir.language.dims import Expected
from tensor_ir.targets.base import BaseTarget
from tilewright_runtime.model import Model
from tuner.models.accuracy import check_sample, measure_accuracy
from tuner.models.building import KernelBuilder
from tuner.models.checking import check_model
from tuner.models.compiling import Tuning, compile_graph
from tuner.models.layers import Layer
from tuner.models.numpy_operators import Array

# A model this large has enough kernels to start the children before it is read.
_LARGE_FILE_BYTES = 2**22
_KERNELS_OF_A_LARGE_FILE = 12


class CompiledFile(NamedTuple):
    """A checked model, with its target, its layers and the input that it was checked on."""

    model: Model
    target: BaseTarget
    layers: list[Layer]
    feed: dict[str, Array]


def compile_file(
    path: Path,
    dimensions: Mapping[str, int],
    builder: KernelBuilder,
    tuning: Tuning | None,
    report: Callable[[str], object],
    precision: str,
    expected: Expected,
    sample: Mapping[str, Any] | None = None,
) -> CompiledFile:
    """Compiles and checks the model in an ONNX file. `report` is told of each step, in a line.

    In a lower precision, its error is measured on the `sample`, or else on the check's input.
    """
    if path.is_file() and path.stat().st_size > _LARGE_FILE_BYTES:
        builder.start_children(_KERNELS_OF_A_LARGE_FILE)
    graph = replace(read_model(path, dimensions), expected=expected)
    if sample is not None:
        check_sample(graph, sample)  # before any time goes into tuning
    model, layers = compile_graph(graph, builder, tuning, report, precision)
    feed, error = check_model(
        path, dimensions, graph, layers, model, model.manifest.sizing, precision
    )
    report(f"Checked: the largest error is {error:.1e} of the largest output")
    if precision in LOW_PRECISIONS:
        model.accuracy = measure_accuracy(
            path, model, layers, precision, sample or feed, bool(sample)
        )
        report(f"In {model.accuracy}")
    return CompiledFile(model, builder.target, layers, feed)
