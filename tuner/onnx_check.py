"""Checks each workload of an ONNX model against ONNX Runtime, on the same nodes with random weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from search_space.errors import InputError
from search_space.network.writing import Fused
from search_space.readers.onnx.importing import Import
from search_space.task import Task, resolve_target
from tuner.kernels import kernel_for
from tuner.lookup import lookup

TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}  # ONNX Runtime narrows after every node
USUAL_TOLERANCE = 1e-3  # of the largest value


def check_import(imported: Import) -> Iterator[tuple[Fused, str | None]]:
    """Each distinct workload, with what is wrong with its kernel, if anything is."""
    for fused in {fused.workload.key: fused for fused in reversed(imported.fused)}.values():
        yield fused, _problem(imported, fused)


def _problem(imported: Import, fused: Fused) -> str | None:
    session = _session(imported, fused)
    kernel = kernel_for(lookup(Task(fused.workload, resolve_target("cpu", 1)), None))
    rng = np.random.default_rng(0)
    for signs in ([-1, 1], [1]):  # a variance, for one, must be positive
        arrays = [
            (rng.uniform(0.3, 1, t.shape) * rng.choice(signs, t.shape)).astype(t.array_dtype)
            if "float" in t.dtype
            else rng.integers(0, 2, t.shape, t.array_dtype)
            for t in fused.workload.inputs
        ]
        pairs = zip(fused.inputs, arrays, strict=True)
        feeds = {
            v.name: np.asarray(array).astype(imported.shapes.dtype(v.name)) for v, array in pairs
        }
        found = kernel(*map(np.asarray, arrays))
        results = zip(
            fused.outputs,
            found if isinstance(found, tuple) else [found],
            session.run(None, feeds),
            strict=True,
        )
        for value, ours, theirs in results:
            ours, theirs = ours.astype(float).ravel(), theirs.astype(float).ravel()
            is_finite = np.isfinite(theirs) & (np.isfinite(ours) | (signs == [1]))
            scale = np.abs(theirs[is_finite]).max(initial=1e-30)
            error = np.abs(ours[is_finite] - theirs[is_finite]).max(initial=0) / scale
            if not error <= TOLERANCES.get(value.dtype, USUAL_TOLERANCE):
                return f"{value.name} differs by {error:.2g} of its largest value"
    return None


def _session(imported: Import, fused: Fused) -> Any:
    """Of the nodes between its inputs and its outputs."""
    try:
        import onnxruntime
    except ImportError:
        raise InputError("checking a model needs ONNX Runtime: pip install onnxruntime") from None
    shapes, inputs = imported.shapes, [value.name for value in fused.inputs]
    needed, nodes = {value.name for value in fused.outputs}, []
    for node in reversed(imported.model.graph.node):
        if needed.intersection(node.output).difference(inputs, shapes.values):
            nodes.append(node)
            needed.update(filter(None, node.input))
    known = sorted(needed.intersection(shapes.values).difference(inputs))
    graph = helper.make_graph(
        nodes[::-1],
        "part",
        [helper.make_value_info(name, shapes.types[name]) for name in inputs],
        [helper.make_value_info(value.name, shapes.types[value.name]) for value in fused.outputs],
        [numpy_helper.from_array(shapes.values[name], name) for name in known],
    )
    opsets = [helper.make_opsetid("", max(shapes.opset, 7))]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
