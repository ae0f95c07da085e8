"""Finds the nodes of a captured graph that do not depend on its inputs, and gives their elements.

PyTorch itself computes them whenever weights are packed, so they may use any operator at all: a
position embedding that is resized, a normalised weight, a mask that follows from a shape.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from model_graph.nodes import Value
from tilewright.pytorch.aliasing import storages_at_barriers
from tilewright.pytorch.aten.operators import FILLS
from tilewright.pytorch.capture import facts, layout_of, sizes_in
from tilewright.pytorch.eager import Eager
from tilewright.pytorch.recording import arguments_of, is_aten, operator_name
from tilewright.pytorch.tensors import as_array
from tilewright.pytorch.weights import is_weight
from tilewright_runtime.cpu.loader import Array


def detach_fills(graph: Any) -> None:
    """Makes each operator like `x.new_ones(3)` into a `full`, which no longer depends on `x`."""
    for node in graph.nodes:
        if is_aten(node) and (name := operator_name(node)) in FILLS and not facts(node).is_barrier:
            given, layout = arguments_of(node), facts(node).layout
            if layout and not given["pin_memory"]:
                fill = given.get("fill_value", FILLS[name])
                node.target, node.args = torch.ops.aten.full.default, (layout.shape, fill)
                node.kwargs = {"dtype": layout.dtype, "device": layout.device}
                facts(node).is_rewritten = True


def mark_weights(graph: Any, arguments: Sequence[Any]) -> None:
    """Marks the placeholders of the parameters and buffers that the graph itself never writes to."""
    written = storages_at_barriers(graph)
    for node, argument in zip(graph.find_nodes(op="placeholder"), arguments, strict=True):
        own = facts(node)
        own.is_weight = (
            bool(own.layout) and is_weight(argument) and written.isdisjoint(own.storages)
        )


def constants_in(stretch: Sequence[Any], written: set[object]) -> set[Any]:
    """Gives the weights that a stretch reads, and its nodes that follow from those alone.

    `written` has the memory that a call of the graph may write to.
    """
    found = {read for node in stretch for read in node.all_input_nodes if facts(read).is_weight}
    for node in stretch:
        is_fixed = found.issuperset(node.all_input_nodes) and not sizes_in(node)
        if is_fixed and written.isdisjoint(facts(node).storages):
            found.add(node)
    return found


def elements(nodes: Mapping[str, Any], weights: Mapping[Any, Any], value: Value) -> Array:
    """Gives a constant's elements on the host, as a `ModelGraph` does. It copies only if it must.

    `nodes` has the graph's nodes by their names, and `weights` has a tensor for each weight's node.
    """
    if value.table is not None:
        return value.table
    node = nodes[value.name]
    (tensor,) = Eager(weights, [node]).run(weights)
    return as_array(tensor, layout_of(node), value.dtype)
