"""An ATen graph as a network, and its groups as regions of that graph."""

import operator
from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from search_space.errors import WorkloadError
from search_space.network.builder import Network
from search_space.network.grouping import Group, group_nodes
from search_space.network.nodes import Kind, UnsupportedError, Value
from search_space.network.writing import Fused, write_group
from tilewright.pytorch.capture import arguments_of, operator_name
from tilewright.pytorch.operators import OPERATORS, Call


class Region(NamedTuple):
    """A group, and the graph's nodes that hold its inputs and outputs, in whatever shape."""

    group: Group
    name: str
    inputs: list[Any]
    outputs: list[Any]

    def written(self, turned: Container[Value]) -> Fused:
        return write_group(self.group, self.name, turned)


def stored(value: Value) -> Value:
    """What it is a reshape of."""
    while value.producer and value.producer.kind is Kind.RESHAPE:
        value = value.producer.operands[0]
    return value


class Translation:
    def __init__(self, graph: Any, constants: Container[Any]) -> None:
        self._network, self._values, self._holders = (
            Network(),
            dict[Any, Value](),
            dict[Value, Any](),
        )
        self.reasons: dict[Any, str] = {}  # why a node is left to PyTorch
        for node in graph.nodes:
            self._network.origin = node
            if node.op == "output" or not node.users:
                self._network.outputs += [self._values[source] for source in node.all_input_nodes]
            elif node.op != "call_function":
                self._hold(node, _value_like(node, node in constants))
            else:
                self._translate(node)
        self.groups = group_nodes(self._network)
        self.regions = list(filter(None, (self._region(g) for g in self.groups if not g.is_opaque)))

    def _hold(self, node: Any, value: Value) -> None:
        value.name, self._holders[value] = node.name, node
        self._values[node] = value

    def _translate(self, node: Any) -> None:
        kept = len(self._network.nodes)
        try:
            if node.target is not operator.getitem:
                self._add(node)
            elif node.args[0] in self.reasons:
                raise UnsupportedError(self.reasons[node.args[0]])
            else:
                self._hold(node, self._values[node.args[0]])
        except UnsupportedError as error:
            del self._network.nodes[kept:]
            self.reasons[node] = str(error)
            self._hold(node, _value_like(node, False))
            self._network.opaque(
                [self._values[source] for source in node.all_input_nodes], self._values[node]
            )

    def _add(self, node: Any) -> None:
        if (build := OPERATORS.get(operator_name(node))) is None or node.target.namespace != "aten":
            raise UnsupportedError("there is no program for it")
        if _is_returned_view(node) and node.target is not torch.ops.aten.reshape.default:
            raise UnsupportedError("it is returned, and must share its source's memory")
        if any(user.target is operator.getitem and user.args[1] for user in node.users):
            raise UnsupportedError("its further outputs are used")
        given = {
            k: self._values[v] if isinstance(v, torch.fx.Node) else v
            for k, v in arguments_of(node).items()
        }
        wanted = _value_like(node, False)
        try:
            made = build(Call(self._network, given, wanted.shape))
        except (KeyError, TypeError, AttributeError, IndexError, ZeroDivisionError):
            raise UnsupportedError("this form of it has no program") from None
        if (made.size, made.dtype) != (wanted.size, wanted.dtype) or made.name:
            raise UnsupportedError("it changes the dtype, or does nothing")
        self._hold(node, made)
        if made.shape != wanted.shape:
            self._values[node] = self._network.reshape(made, wanted.shape)
            self._values[node].name = node.name

    def _region(self, group: Group) -> Region | None:
        origins: list[Any] = list(dict.fromkeys(node.origin for node in group.nodes))
        name = f"{origins[0].name} ({'+'.join(dict.fromkeys(operator_name(o).strip('_') for o in origins))})"[
            :200
        ]
        with suppress(KeyError, WorkloadError):
            inputs = [self._holders[stored(value)] for value in write_group(group, name).inputs]
            return Region(group, name, inputs, [self._holders[value] for value in group.outputs])
        self.reasons |= dict.fromkeys(
            origins, "its program would be too large, or only a part of an operator"
        )
        return None


def _is_returned_view(node: Any) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view and any(user.op == "output" or _is_returned_view(user) for user in node.users)


def _value_like(node: Any, is_constant: bool) -> Value:
    example = node.meta.get("val")
    example = example[0] if isinstance(example, tuple | list) and example else example
    if not isinstance(example, torch.Tensor) or not all(
        isinstance(size, int) for size in example.shape
    ):
        return Value("", (), "something other than a tensor of known shape")
    dtype = str(example.dtype).removeprefix("torch.")
    return Value("", tuple(example.shape), "int8" if dtype == "bool" else dtype, is_constant)
