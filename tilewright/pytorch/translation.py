"""Translates nodes of a captured graph into a network, which is then a model like any other.

A network's tensors lie in row-major order. So one that eager lays out otherwise, as with its
channels last, enters or leaves through a transpose, and no call has to copy it.
"""

import math
import operator
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from torch.fx.node import Node, map_arg

from model_graph.arithmetic import EXACT_WHOLE_NUMBERS, kernel_dtype
from model_graph.builder import Network
from model_graph.nodes import VIEWS, UnsupportedError, Value
from model_graph.origins import Origin
from tensor_ir.errors import VariableSizeError
from tensor_ir.ops.formulas import function
from tilewright.pytorch.aten.calls import HALVES, Call, promoted
from tilewright.pytorch.aten.operators import (
    NORMS,
    OPERATORS,
    UNPROMOTED_ARGUMENTS,
    UNPROMOTED_OPERATORS,
)
from tilewright.pytorch.capture import NO_PROGRAM, facts, layout_of
from tilewright.pytorch.eager import Eager
from tilewright.pytorch.recording import arguments_of, is_aten, operator_name
from tilewright.pytorch.tensors import as_array
from tilewright_runtime.tensors import DTYPE_BYTES

_MOST_KNOWN_ELEMENTS = 2**20  # a larger constant is not looked at


class Translation:
    """A translation is a growing network. Any node that it reads but was not given is an input of it."""

    def __init__(self, constants: Container[Any], device: Any) -> None:
        self.network = Network(is_for_cpus=True)
        self.inputs: dict[Any, Value] = {}
        self._constants, self._device = constants, device
        self._values: dict[Any, Any] = {}  # a list of values, for a node that gives several
        # Layers often repeat a call, as when each makes its own mask. The first stands for all.
        self._first_calls: dict[str, Any] = {}
        self._firsts: dict[Any, Any] = {}
        self._is_known: dict[Any, bool] = {}

    def note_repeats(self, constants: Sequence[Any]) -> None:
        """Finds the constants that repeat earlier ones, so that each is stored once. They are in order."""
        for node in constants:
            self._first(node)

    def add(self, node: Any) -> None:
        """Adds a node, or raises UnsupportedError if no program would mean what eager's does."""
        first = self._first(node)
        if node.target is operator.getitem:
            self._values[node] = self._item(node)
        elif (
            first in self._values
            and first not in self.inputs
            and not _further_outputs_are_used(node)
        ):
            self._values[node] = self._values[first]
        else:
            self.network.origin = Origin(
                len(self._values), node.name, operator_name(node).strip("_")
            )
            self._values[node] = self._translated(node)

    def output(self, node: Any) -> Value:
        """Makes a node an output, with its elements in the order in which eager lays them out."""
        value: Value = self._values[node]
        order = layout_of(node).memory_order()
        self.network.origin = None
        if order != sorted(order):
            value = self.network.transpose(value, order)
        self.network.outputs.append(value)
        return value

    def _item(self, node: Any) -> Value:
        source, place = node.args
        if source not in self._values:
            raise UnsupportedError(facts(source).reason or NO_PROGRAM)
        made = self._values[source]
        item: Value = made[place] if isinstance(made, list) else made
        return item

    def _first(self, node: Any) -> Any:
        """Gives the first node that this translation has met which makes the same call as this one."""
        if node not in self._firsts and is_aten(node):
            operands = map_arg((node.args, node.kwargs), lambda read: self._firsts.get(read, read))
            call = f"{node.target} {operands} {facts(node).layout}"
            self._firsts[node] = self._first_calls.setdefault(call, node)
        return self._firsts.get(node, node)

    def _translated(self, node: Any) -> Value | list[Value]:
        if (build := OPERATORS.get(operator_name(node))) is None:
            raise UnsupportedError(NO_PROGRAM)
        call = self._call(node)
        try:
            made = build(call)
        except (KeyError, TypeError, AttributeError, IndexError, ZeroDivisionError):
            raise UnsupportedError("this form of it has no program") from None
        if isinstance(made, list):
            return made
        if _further_outputs_are_used(node):
            raise UnsupportedError("its further outputs are used")
        if call.dtype in HALVES and made.dtype == "float32" and operator_name(node) in NORMS:
            made = self.network.map(function(call.dtype), made, dtype=call.dtype)
        if (made.size, made.dtype) != (math.prod(call.shape), kernel_dtype(call.dtype)):
            raise UnsupportedError("it changes the dtype")
        if made.dtype in HALVES and made.producer and made.producer.kind not in VIEWS:
            # A kernel computes in float32, but eager rounds each result, and so may overflow.
            made = self.network.map(function(made.dtype), made)
        made.name = made.name or node.name
        if made.shape != call.shape:
            made = self.network.reshape(made, call.shape)
            made.name = node.name
        return made

    def _call(self, node: Any) -> Call:
        """Collects a node's arguments, each in the dtype that the operator computes it in."""
        dtype, *read = (self._dtype(each) for each in (node, *node.all_input_nodes))
        # A kernel computes all its floats in float64 if it reads any, and otherwise none.
        if "float64" in read and dtype != "float64":
            raise UnsupportedError(f"it converts float64 to {dtype}")
        if dtype == "float64" and dtype not in read:
            raise UnsupportedError("it converts to float64")
        promotes, given = operator_name(node) not in UNPROMOTED_OPERATORS, arguments_of(node)
        promotes &= not (dtype in HALVES and operator_name(node) in NORMS)
        dtypes = {name: self._dtype(x) for name, x in given.items() if isinstance(x, Node)}

        def converted(source: Any) -> Value:
            return promoted(self.network, self._value(source), self._dtype(source), dtype)

        for name, argument in given.items():
            is_promoted = promotes and name not in UNPROMOTED_ARGUMENTS
            given[name] = map_arg(argument, converted if is_promoted else self._value)
        shape, kind = layout_of(node).shape, self._device.type
        return Call(self.network, node.target, given, dtypes, shape, dtype, kind)

    def _dtype(self, node: Any) -> str:
        """Gives the dtype of a node's tensor, if kernels can work on that tensor."""
        layout = facts(node).layout
        if layout is None or layout.device != self._device:
            raise UnsupportedError("its tensors are on another device")
        if (dtype := str(layout.dtype).removeprefix("torch.")) not in DTYPE_BYTES:
            raise UnsupportedError(f"it works on {dtype}")
        return dtype

    def _value(self, node: Any) -> Value:
        """Gives a node's value, and makes it an input or a constant if it has none yet."""
        if node in self._constants:
            node = self._firsts.get(node, node)
        if node not in self._values:
            self._values[node] = self._entering(node)
        value: Value = self._values[node]
        return value

    def _entering(self, node: Any) -> Value:
        layout, dtype = layout_of(node), kernel_dtype(self._dtype(node))
        order = layout.memory_order()
        value = Value(
            node.name, tuple(layout.shape[n] for n in order), dtype, node in self._constants
        )
        if not value.is_constant:
            self.inputs[node] = value
        elif 0 < value.size <= _MOST_KNOWN_ELEMENTS and self._follows_from_graph(node):
            _look_at(node, value)
        if order == sorted(order):
            return value
        return self.network.transpose(value, [order.index(n) for n in range(len(order))])

    def _follows_from_graph(self, node: Any) -> bool:
        """Says whether a constant is made by ATen's operators from no weight, so that it never changes."""
        pending = [node]
        while pending:
            latest = pending[-1]
            if unseen := [read for read in latest.all_input_nodes if read not in self._is_known]:
                pending += unseen
                continue
            is_plain = is_aten(latest) or (
                latest.target is operator.getitem and not facts(latest).reason
            )
            reads = map(self._is_known.get, latest.all_input_nodes)
            self._is_known[pending.pop()] = is_plain and all(reads)
        return self._is_known[node]


def _look_at(node: Any, value: Value) -> None:
    """Notes the elements of a constant that never changes, if they are integers or all the same."""
    (tensor,) = Eager((), [node]).run({})
    array = as_array(tensor, layout_of(node), value.dtype)
    rows, first = array.reshape(-1, 1).view(np.uint8), float(array.flat[0])
    if "float" not in value.dtype:
        value.table = array.copy()
    is_exact = "float" in value.dtype or abs(first) <= EXACT_WHOLE_NUMBERS
    if is_exact and value.dtype != "float64" and (rows == rows[0]).all():
        value.literal = first


def _further_outputs_are_used(node: Any) -> bool:
    return any(user.target is operator.getitem and user.args[1] for user in node.users)


def give_reasons(nodes: Sequence[Any], constants: Container[Any], device: Any) -> None:
    """Tries to translate each node, and gives a reason to each one that has to stay with PyTorch."""
    trial = Translation(constants, device)
    for node in nodes:
        if not facts(node).reason:
            try:
                trial.add(node)
            except (UnsupportedError, VariableSizeError) as error:
                facts(node).reason = str(error)
