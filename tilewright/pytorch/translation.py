"""Translates a captured graph into networks, and finds the regions of it that kernels can compute.

Each stretch between two barriers becomes one network, and each of its groups one region.
"""

import operator
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from model_graph.builder import Network
from model_graph.grouping import Group, group_nodes
from model_graph.nodes import Kind, UnsupportedError, Value
from model_graph.writing import Fused, write_group
from tensor_ir.errors import WorkloadError
from tensor_ir.limits import NAME_CHARACTERS
from tensor_ir.ops.formulas import function
from tilewright.pytorch.aliasing import exposed_views, stretches
from tilewright.pytorch.capture import NO_PROGRAM, facts
from tilewright.pytorch.operators import HALVES, OPERATORS, Call
from tilewright.pytorch.recording import arguments_of, operator_name

_MASKS = ("mask", "condition", "attn_mask")  # the arguments that select, and are not promoted


class Region(NamedTuple):
    """A region is a group, with the graph's nodes that hold its inputs and outputs in whatever shape."""

    group: Group
    name: str
    inputs: list[Any]
    outputs: list[Any]

    def written(self, with_channels_last: Container[Value]) -> Fused:
        """Gives the region's workload, for these images having their channels last."""
        return write_group(self.group, self.name, with_channels_last)


def stored(value: Value) -> Value:
    """Gives the value that this one is a reshape of, or itself if it is no reshape."""
    while value.producer and value.producer.kind is Kind.RESHAPE:
        value = value.producer.operands[0]
    return value


def translate(graph: Any, constants: Container[Any], device_type: str) -> list[Region]:
    """Finds the regions that kernels can compute, and gives every node that is left a reason."""
    for node in reversed(graph.nodes):
        if node.target is operator.getitem and not node.users and not facts(node).reason:
            graph.erase_node(node)
    return [
        region
        for stretch in stretches(graph)
        for region in _Translation(stretch, constants, device_type).regions()
    ]


class _Translation:
    """Builds the network of one stretch, and keeps track of which node holds which value."""

    def __init__(self, stretch: Sequence[Any], constants: Container[Any], device_type: str) -> None:
        self._network, self._device_type = Network(), device_type
        self._values: dict[Any, Value] = {}
        self._holders: dict[Value, Any] = {}
        members, self._exposed = set(stretch), exposed_views(stretch)
        for node in stretch:
            for source in node.all_input_nodes:
                if source not in self._values:
                    self._hold(source, _value_like(source, source in constants))
            self._network.origin = node
            self._translate(node)
            # PyTorch runs what is left to it even if nobody reads the result, since it may raise.
            if facts(node).reason or not members.issuperset(node.users):
                self._network.outputs.append(self._values[node])

    def regions(self) -> list[Region]:
        groups = (group for group in group_nodes(self._network) if not group.is_opaque)
        return list(filter(None, map(self._region, groups)))

    def _hold(self, node: Any, value: Value) -> None:
        """Records that a node of the graph holds this value of the network."""
        value.name, self._holders[value] = node.name, node
        self._values[node] = value

    def _translate(self, node: Any) -> None:
        """Adds a node to the network. If that fails it adds an opaque one, and notes the reason."""
        kept = len(self._network.nodes)
        try:
            if reason := facts(node).reason:
                raise UnsupportedError(reason)
            if node.target is not operator.getitem:
                self._add(node)
            elif reason := facts(node.args[0]).reason:
                raise UnsupportedError(reason)
            else:
                self._hold(node, self._values[node.args[0]])
        except UnsupportedError as error:
            del self._network.nodes[kept:]
            facts(node).reason = str(error)
            self._hold(node, _value_like(node, False))
            self._network.opaque(
                [self._values[source] for source in node.all_input_nodes], self._values[node]
            )

    def _add(self, node: Any) -> None:
        """Adds a node's operator, or raises UnsupportedError if it would not mean what eager's does."""
        if (build := OPERATORS.get(operator_name(node))) is None:
            raise UnsupportedError(NO_PROGRAM)
        if node in self._exposed:
            raise UnsupportedError("it must share its source's memory")
        if any(user.target is operator.getitem and user.args[1] for user in node.users):
            raise UnsupportedError("its further outputs are used")
        layouts = (facts(each).layout for each in (node, *node.all_input_nodes))
        if not all(layout and layout.device.type == self._device_type for layout in layouts):
            raise UnsupportedError("its tensors are on another device")
        wanted = _value_like(node, False)
        given = {
            name: self._promoted(argument, name, wanted.dtype)
            for name, argument in arguments_of(node).items()
        }
        try:
            made = build(Call(self._network, given, wanted.shape, self._device_type))
        except (KeyError, TypeError, AttributeError, IndexError, ZeroDivisionError):
            raise UnsupportedError("this form of it has no program") from None
        if (made.size, made.dtype) != (wanted.size, wanted.dtype) or made.name:
            raise UnsupportedError("it changes the dtype, or does nothing")
        is_computed = made.producer and made.producer.kind not in (Kind.VIEW, Kind.RESHAPE)
        if made.dtype in HALVES and is_computed:
            # A kernel computes in float32, but eager rounds each result, and so may overflow.
            made = self._network.map(function(made.dtype), made)
        self._hold(node, made)
        if made.shape != wanted.shape:
            self._values[node] = self._network.reshape(made, wanted.shape)
            self._values[node].name = node.name

    def _promoted(self, argument: Any, name: str, dtype: str) -> Any:
        """Gives a tensor argument as a value that suits the result's `dtype`, and any other as it is.

        PyTorch converts the operands to that dtype before it computes anything.
        """
        if not isinstance(argument, torch.fx.Node):
            return argument
        value = self._values[argument]
        if value.dtype == dtype or (name in _MASKS and value.dtype == "int8"):
            return value
        if dtype != "float32" or value.dtype not in ("int8", "int32", *HALVES):
            raise UnsupportedError(f"it converts {value.dtype} to {dtype}")
        return value if value.dtype in HALVES else self._network.as_float32(value)

    def _region(self, group: Group) -> Region | None:
        """Gives a group's region. If there can be none, it leaves the group's nodes to PyTorch."""
        origins: list[Any] = list(dict.fromkeys(node.origin for node in group.nodes))
        operators = dict.fromkeys(operator_name(origin).strip("_") for origin in origins)
        name = f"{origins[0].name} ({'+'.join(operators)})"[:NAME_CHARACTERS]
        with suppress(KeyError, WorkloadError):
            inputs = [self._holders[stored(value)] for value in write_group(group, name).inputs]
            return Region(group, name, inputs, [self._holders[value] for value in group.outputs])
        for origin in origins:
            facts(origin).reason = "its program would be too large, or only a part of an operator"
        return None


def _value_like(node: Any, is_constant: bool) -> Value:
    """Gives a new value with a node's shape and dtype. Kernels take booleans as int8."""
    if (layout := facts(node).layout) is None:
        return Value("", (), "something other than a tensor of known shape")
    dtype = str(layout.dtype).removeprefix("torch.")
    return Value("", layout.shape, "int8" if dtype == "bool" else dtype, is_constant)
