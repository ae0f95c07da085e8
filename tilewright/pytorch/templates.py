"""Captures a graph with symbolic shapes once, for all the sizes that Dynamo's guards let through.

The graph runs on fake tensors while Dynamo compiles. So whenever an operator's path depends on a
size, that becomes one more guard, and the captured operators are right for every call that arrives.
"""

import dataclasses
import logging
import operator
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.node import map_aggregate

from tensor_ir.errors import VariableSizeError
from tilewright.pytorch.aliasing import shares_memory
from tilewright.pytorch.capture import Source, capture, facts
from tilewright.pytorch.ranges import Ranges, Symbol
from tilewright.pytorch.recording import is_aten
from tilewright.pytorch.tensors import Layout, is_plain

logger = logging.getLogger("tilewright")


class Template:
    """A template is a captured graph whose sizes are PyTorch's symbolic ones."""

    def __init__(self, graph: Any, symbols: Sequence[Symbol]) -> None:
        self._graph, self._symbols = graph, symbols
        self._is_grad_enabled = torch.is_grad_enabled()

    def covering(self, earlier: Ranges, arguments: Sequence[Any]) -> Any | None:
        """Gives a captured graph for a call and for the `earlier` ranges, or None if none can serve both."""
        if torch.is_grad_enabled() != self._is_grad_enabled:
            return None
        try:
            return self._with(earlier.grown(self._symbols, arguments))
        except VariableSizeError as error:
            logger.debug("Each set of shapes is compiled by itself, since %s", error)
            return None

    def _with(self, ranges: Ranges) -> Any:
        size_of, copies, graph = ranges.converter(), dict[Any, Any](), torch.fx.Graph()

        def converted(value: Any) -> Any:
            if isinstance(value, torch.SymInt):
                return size_of(value.node.expr)
            if isinstance(value, torch.SymFloat | torch.SymBool):
                if value.node.expr.free_symbols:
                    raise VariableSizeError(f"{value} is no whole number")
                return value.node.hint
            return copies[value] if isinstance(value, torch.fx.Node) else value

        for node in self._graph.nodes:
            args, kwargs = map_aggregate((node.args, node.kwargs), converted)
            copies[node] = copy = graph.create_node(node.op, node.target, args, kwargs, node.name)
            copy.meta.update(node.meta)
            if node.op == "output":
                copy.meta["ranges"] = ranges
                continue
            copy.meta["facts"] = own = dataclasses.replace(facts(node))
            if own.layout:
                own.layout = Layout(*map_aggregate(tuple(own.layout), converted))
                # Later views were planned for a fake tensor's strides, which a real one may not have.
                own.is_rewritten = _is_new_tensor(node)
        return graph


def _is_new_tensor(node: Any) -> bool:
    """Says whether a node is one tensor that an ATen operator has made, in memory of its own."""
    if node.target is operator.getitem and not facts(node).reason:
        return is_aten(node.args[0]) and not shares_memory(node.args[0])
    is_single = is_aten(node) and [str(y.type) for y in node.target._schema.returns] == ["Tensor"]
    return is_single and not shares_memory(node)


def template_of(source: Source, real_inputs: Sequence[Any]) -> Template | None:
    """Captures a graph that Dynamo is compiling. It gives None if no ranges can stand for its symbols."""
    examples = [
        n.meta.get("example_value") for n in source.module.graph.find_nodes(op="placeholder")
    ]
    if (
        not source.varying
        or source.shaped_by_data
        or not all(map(_is_usable, examples, real_inputs))
    ):
        return None
    mode, is_grad_enabled = detect_fake_mode(examples), torch.is_grad_enabled()
    if mode is None:
        return None
    try:
        with (
            patch.object(mode, "allow_non_fake_inputs", True),
            mode.shape_env.ignore_fresh_unbacked_symbols(),
            torch.set_grad_enabled(is_grad_enabled),
            enable_python_dispatcher(),
            mode,
        ):
            graph, _ = capture(source, list(map(_fresh, examples)))
    except Exception as error:  # some operators cannot run on fake tensors
        logger.debug("Each set of shapes is compiled by itself, after %r", error)
        return None
    symbols: dict[Any, Symbol] = {}
    for symbol in _symbols(examples, mode.shape_env):
        symbols.setdefault(symbol.symbol, symbol)
    return Template(graph, list(symbols.values()))


def _is_usable(example: Any, real: Any) -> bool:
    """Says whether an input is a whole number, or a tensor on the CPU whose shape the graph leaves alone."""
    if not isinstance(example, torch.Tensor):
        return isinstance(example, int | torch.SymInt)
    hints = [size.node.hint if isinstance(size, torch.SymInt) else size for size in example.shape]
    return is_plain(real) and real.is_cpu and hints == list(real.shape)


def _fresh(example: Any) -> Any:
    """Copies a fake input, since the graph may write to it."""
    if not isinstance(example, torch.Tensor):
        return example
    return Layout.of(example).empty().requires_grad_(example.requires_grad)


def _symbols(examples: Sequence[Any], shape_env: Any) -> Iterator[Symbol]:
    """Gives each place where a symbol stands alone: first in shapes, then in strides, then as a number."""
    tensors = [(n, each) for n, each in enumerate(examples) if isinstance(each, torch.Tensor)]
    places = [
        *((size, n, d, False) for n, each in tensors for d, size in enumerate(each.shape)),
        *((size, n, d, True) for n, each in tensors for d, size in enumerate(each.stride())),
        *((each, n, None, False) for n, each in enumerate(examples)),
    ]
    for size, place, dimension, is_stride in places:
        if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol:
            bounds = shape_env.var_to_range[symbol]
            first, last = int(max(float(bounds.lower), 0)), float(bounds.upper)
            yield Symbol(symbol, first, last, place, dimension, is_stride)
