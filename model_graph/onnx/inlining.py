"""Inlines a model's own functions, after counting how large the model will then be.

Thirty functions that each call the one before twice fit in 2 KB and make half a billion nodes. So each
function is measured once, a call counts as its callee's whole size, and nothing is expanded until
the total is known to be within the limits.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError
from onnx import checker, inliner

from model_graph.onnx import limits
from model_graph.onnx.failures import first_line
from model_graph.onnx.graphs import all_nodes, is_standard, subgraphs
from tensor_ir.errors import InputError, shown


@dataclass
class _Size:
    """A size is what some nodes amount to when every call among them is inlined."""

    nodes: int = 0
    links: int = 0  # the nodes, with one more for each of their inputs, outputs and attributes
    function_bytes: int = 0  # of the functions that are copied in
    references: int = 0  # attributes that are copied from a call
    nesting: int = 0  # of subgraphs
    depth: int = 0  # of calls and subgraphs

    def add(self, inner: "_Size", is_subgraph: bool) -> None:
        """Adds the size of a function that is called, or of a subgraph."""
        self.nodes += inner.nodes
        self.links += inner.links
        self.function_bytes += inner.function_bytes
        self.references += inner.references
        self.nesting = max(self.nesting, inner.nesting + 1 if is_subgraph else inner.nesting)
        self.depth = max(self.depth, inner.depth + 1)


def inline_functions(model: Any, what: str) -> Any:
    """Gives the model with its own functions inlined, or raises InputError if that is past a limit."""
    _drop_functions_of_graphs(model)
    size = _Measurer(model, what).measure(model.graph.node, 0)
    when = " once its functions are inlined" if model.functions else ""
    for count, limit, things in (
        (size.nodes, limits.NODES, "nodes"),
        (size.links, limits.LINKS, "nodes, inputs, outputs and attributes"),
        (size.nesting, limits.NESTING, "levels of subgraphs"),
        (size.depth, limits.CALL_DEPTH, "levels of calls and subgraphs"),
    ):
        if count > limit:
            raise InputError(f"{what} has {count:,} {things}{when}; the limit is {limit:,}")
    if not model.functions:
        return model
    _check_growth(model, size, what)
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, DecodeError, checker.ValidationError) as error:
        raise InputError(
            f"the functions of {what} cannot be inlined: {first_line(error)}"
        ) from None


def _identifier(domain: str, name: str, holder: Any) -> str:
    """Spells a function's identifier as ONNX's inliner does, so that both find the same callee.

    `holder` is the function or a call of it.
    """
    identifier = f"{'' if is_standard(domain) else domain}::{name}"
    overload = getattr(holder, "overload", "")
    return f"{identifier}::{overload}" if overload else identifier


def _callee(node: Any) -> str:
    return _identifier(node.domain, node.op_type, node)


def _functions(model: Any) -> dict[str, Any]:
    return {_identifier(one.domain, one.name, one): one for one in model.functions}


def _written_nodes(model: Any) -> Iterable[Any]:
    """Gives every node that is written in the file: in its graph, functions and subgraphs."""
    return (node for body in (model.graph, *model.functions) for node in all_nodes(body.node))


def _links(node: Any) -> int:
    return 1 + len(node.input) + len(node.output) + len(node.attribute)


def _drop_functions_of_graphs(model: Any) -> None:
    """Removes each function that takes a graph, so that its calls stay and are listed as unsupported.

    A graph that is passed on can double at each call, and it ends in control flow in any case.
    """
    if not model.functions:
        return
    takers = {_callee(node) for node in _written_nodes(model) if subgraphs(node)}
    kept = [
        function
        for function in model.functions
        if _identifier(function.domain, function.name, function) not in takers
        and not any(a.HasField("g") or a.graphs for a in function.attribute_proto)
    ]
    if len(kept) < len(model.functions):
        model.ClearField("functions")
        model.functions.extend(kept)


class _Measurer:
    """Works out what nodes would amount to once inlined, and visits each function only once."""

    def __init__(self, model: Any, what: str) -> None:
        self._functions, self._what = _functions(model), what
        if len(self._functions) < len(model.functions):
            raise InputError(f"{what} is damaged: two of its functions have the same name")
        self._sizes: dict[str, _Size | None] = {}  # None while the function is being measured

    def measure(self, nodes: Iterable[Any], depth: int) -> _Size:
        """Gives the size of nodes that lie inside `depth` calls and subgraphs."""
        if depth > limits.CALL_DEPTH:
            raise InputError(
                f"{self._what} has more levels of calls and subgraphs than the limit "
                f"of {limits.CALL_DEPTH}"
            )
        size = _Size()
        for node in nodes:
            size.links += _links(node)
            size.references += sum(bool(a.ref_attr_name) for a in node.attribute)
            if self._functions and (callee := _callee(node)) in self._functions:
                size.add(self._function_size(callee, depth + 1), is_subgraph=False)
                continue
            size.nodes += 1
            for graph in subgraphs(node):
                size.add(self.measure(graph.node, depth + 1), is_subgraph=True)
        return size

    def _function_size(self, identifier: str, depth: int) -> _Size:
        """Gives the size that one call of a function adds, and refuses a function that calls itself."""
        function = self._functions[identifier]
        if identifier not in self._sizes:
            self._sizes[identifier] = None
            self._sizes[identifier] = own = self.measure(function.node, depth)
            own.function_bytes += function.ByteSize()
            own.links += len(function.input) + len(function.output) + len(function.value_info)
        if (size := self._sizes[identifier]) is None:
            raise InputError(
                f"{self._what} is damaged: its function {shown(function.name)} calls itself"
            )
        return size


def _check_growth(model: Any, size: _Size, what: str) -> None:
    """Refuses a model that inlining would make far larger than its file."""
    functions, nodes = _functions(model), list(_written_nodes(model))
    if (factor := size.links // sum(map(_links, nodes))) > limits.INLINING_FACTOR:
        raise InputError(
            f"{what} grows {factor:,} times when its functions are inlined; "
            f"the limit is {limits.INLINING_FACTOR:,} times"
        )
    # A call's names and attributes replace those in the body, so each may become the longest one.
    calls = [node for node in nodes if _callee(node) in functions]
    names = [name for call in calls for name in (*call.input, *call.output)]
    attributes = [attribute for call in calls for attribute in call.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    added = (
        size.function_bytes
        - sum(function.ByteSize() for function in model.functions)
        + size.links * max(map(len, names), default=0)
        + size.references * max((attribute.ByteSize() for attribute in attributes), default=0)
    )
    if added > limits.INLINED_BYTES:
        raise InputError(
            f"{what} grows by up to {added:,} bytes when its functions are inlined; "
            f"the limit is {limits.INLINED_BYTES:,}"
        )
