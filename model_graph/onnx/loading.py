"""Turns a file's bytes into a model with its functions and QLinear operators written out, in order."""

import graphlib
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from model_graph.onnx import limits
from model_graph.onnx.expansions import expand_quantized_operators
from model_graph.onnx.graphs import all_nodes, is_standard, read_names, subgraphs
from model_graph.onnx.inlining import inline_functions
from tensor_ir.errors import InputError, shown


def load_model(data: bytes, what: str) -> Any:
    """Parses a model and prepares it for reading.

    Raises InputError if the file is no model, is damaged, or is past a limit.
    """
    model = _parse(data, what)
    bodies = (model.graph, *model.functions)
    if (count := sum(len(body.node) for body in bodies)) > limits.NODES:
        raise InputError(f"{what} has {count:,} nodes; the limit is {limits.NODES:,}")
    # Protocol buffers give bytes in place of a text that they cannot decode.
    if not all(isinstance(name, str) for name in _names(model)):
        raise InputError(f"{what} is damaged: it has a name that is not UTF-8")
    if not any(is_standard(opset.domain) for opset in model.opset_import):
        # The model's only standard operators are then those in its functions.
        imported = (opset for function in model.functions for opset in function.opset_import)
        model.opset_import.extend([opset for opset in imported if is_standard(opset.domain)][:1])
    model = inline_functions(model, what)
    expand_quantized_operators(model)
    _sort_nodes(model.graph, what)
    return model


def _parse(data: bytes, what: str) -> Any:
    """Parses the bytes as a model that has nodes, outputs and an opset, or raises InputError."""
    try:
        model = onnx.load_model_from_string(data)
    except (DecodeError, ValueError):
        model = None
    if model is None or not (model.graph.node and model.graph.output and model.opset_import):
        if data.startswith(b"version https://git-lfs"):
            cause = "it is a Git LFS pointer; fetch the file"
        else:
            cause = "it is cut short, or another kind of file"
        raise InputError(f"{what} is not an ONNX model: {cause}")
    return model


def _names(model: Any) -> Iterator[str | bytes]:
    """Yields every name in the model that the reader looks at."""
    graphs = [model.graph]
    for body in (model.graph, *model.functions):
        for node in all_nodes(body.node):
            yield from (node.op_type, node.domain, node.name, getattr(node, "overload", ""))
            yield from (*node.input, *node.output)
            yield from (attribute.name for attribute in node.attribute)
            graphs += subgraphs(node)
    for function in model.functions:
        yield from (function.name, function.domain, getattr(function, "overload", ""))
        yield from (*function.input, *function.output)
    for graph in graphs:
        yield from _initializer_names(graph)
        for info in (*graph.input, *graph.output, *graph.value_info):
            yield info.name
            yield from (size.dim_param for size in info.type.tensor_type.shape.dim)


def _initializer_names(graph: Any) -> list[str]:
    dense = [tensor.name for tensor in graph.initializer]
    return dense + [tensor.values.name for tensor in graph.sparse_initializer]


def _sort_nodes(graph: Any, what: str) -> None:
    """Puts each node after those that it reads.

    The specification asks for that order, but ONNX Runtime does not, and some optimizers lose it.
    """
    given = {*_initializer_names(graph), *(info.name for info in graph.input)}
    writers: dict[str, int] = {}
    for number, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in writers or name in given:
                raise InputError(f"{what} is damaged: it defines {shown(name)} twice")
            writers[name] = number
    sources = {
        number: [writers[name] for name in read_names(node) if name in writers]
        for number, node in enumerate(graph.node)
    }
    if all(source < number for number, own in sources.items() for source in own):
        return
    try:
        nodes = [graph.node[n] for n in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        name = next(filter(None, graph.node[error.args[1][0]].output))
        raise InputError(f"{what} is damaged: {shown(name)} depends on itself") from None
    graph.ClearField("node")
    graph.node.extend(nodes)
