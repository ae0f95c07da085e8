"""Runs Dynamo's graph once, eagerly, and writes down what it did as a graph.

Each of Dynamo's calls becomes one of three things:

    F.linear(x, w, b)    its ATen operators, t and addmm, since some of them have a program
    x.sort(0)            the same call, which PyTorch makes at any time after x is ready
    x[0] = torch.rand()  a barrier: the same call, after all that came before it and before the rest

Whatever is not known to be free of effects is a barrier, so it means what it does in eager.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.fx.node import map_aggregate, map_arg

from tilewright.pytorch.aten.operators import FILLS, OPERATORS
from tilewright.pytorch.floats import is_float_input
from tilewright.pytorch.ranges import Ranges
from tilewright.pytorch.recording import (
    Operation,
    Recorder,
    hidden_effect,
    is_repeatable,
    operator_name,
    written_by,
)
from tilewright.pytorch.tensors import Layout, is_plain, storages_of, tensors_in
from tilewright_runtime.sizes import Size

NO_PROGRAM = "there is no program for it"
UPDATES = "it updates a tensor in place"
_EXPANDED = {*FILLS, *OPERATORS}
# Given only fixed values, these need not be called again.
_WITHOUT_EFFECT = (torch._assert, torch._C._log_api_usage_once)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass
class Facts:
    """Facts are what is known about a node of a captured graph."""

    layout: Layout | None  # of its first result; None unless that is a plain tensor of fixed shape
    storages: frozenset[object]  # under its results
    reason: str | None = None  # why it is left to PyTorch, if that is known before translation
    is_barrier: bool = False
    is_weight: bool = False
    is_rewritten: bool = False  # into another operator, which need not give the same strides
    is_cast_already: bool = (
        False  # it was recorded under autocast, whose casts are nodes of their own
    )


def facts(node: Any) -> Facts:
    found: Facts = node.meta["facts"]
    return found


def layout_of(node: Any) -> Layout:
    """Gives the layout that eager gives a node, which must be a plain tensor."""
    layout = facts(node).layout
    assert layout
    return layout


def ranges_of(graph: Any) -> Ranges:
    """Gives the ranges of a captured graph's sizes."""
    found: Ranges = graph.output_node().meta.get("ranges", Ranges())
    return found


def sizes_in(node: Any) -> list[int]:
    """Gives the run-time sizes among a node's arguments."""
    leaves: list[Any] = []
    map_aggregate((node.args, node.kwargs), leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Size)]


class Source:
    """A source is Dynamo's graph, with what its symbolic examples say about every call of it."""

    def __init__(self, module: Any) -> None:
        self.module = module
        examples = {node: node.meta.get("example_value") for node in module.graph.nodes}
        inputs = [examples[node] for node in module.graph.find_nodes(op="placeholder")]
        sizes = [_symbolic_sizes(example) for example in inputs]
        # The arguments whose shapes or values may differ. Dynamo's guards have fixed all else,
        # such as dtypes, devices and the need for gradients.
        self.varying = [place for place, own in enumerate(sizes) if own]
        known = set().union(*(free_symbols(own) for own in sizes))
        self.fixed_numbers = {
            node
            for node, example in examples.items()
            if isinstance(example, (*_SYMBOLIC, torch.Size)) and set(free_symbols(example)) <= known
        }
        self.shaped_by_data = {
            node
            for node, example in examples.items()
            if any(free_unbacked_symbols(_symbolic_sizes(t)) for t in tensors_in(example))
        }


def _symbolic_sizes(example: Any) -> list[Any]:
    """Gives the symbolic ones among a tensor's sizes and strides, or a symbolic number itself."""
    sizes = [example]
    if isinstance(example, torch.Tensor):
        is_strided = example.layout == torch.strided and not example.is_nested
        sizes = [*example.shape, *example.stride()] if is_strided else []
    return [size for size in sizes if isinstance(size, _SYMBOLIC)]


def capture(source: Source, arguments: Sequence[Any]) -> tuple[Any, Any]:
    """Gives the captured graph and eager's result. Any error is the model's own.

    The graph has a placeholder for each argument.
    """
    run = _Capture(source)
    return run.graph, run.run(arguments)


class _Capture:
    """Interprets Dynamo's graph node by node, and builds the captured graph beside it."""

    def __init__(self, source: Source) -> None:
        self._source, self.graph = source, torch.fx.Graph()
        # For each of Dynamo's nodes: its value in this call, and its value in terms of our nodes.
        self._values: dict[Any, Any] = {}
        self._terms: dict[Any, Any] = {}
        self._updates: dict[Any, Any] = {}  # from a node to the one that updated it in place

    def run(self, arguments: Sequence[Any]) -> Any:
        """Runs the graph on these arguments, and gives its result."""
        *nodes, output = self._source.module.graph.nodes
        last_use = {read: node for node in (*nodes, output) for read in node.all_input_nodes}
        given = iter(arguments)
        for node in nodes:
            if node.op == "placeholder":
                self._values[node] = value = next(given)
                self._terms[node] = self._add(node.op, node.name, node.name, value)
            elif node.op == "get_attr":
                self._values[node] = value = operator.attrgetter(node.target)(self._source.module)
                self._terms[node] = self._add(node.op, node.target, node.name, value)
                self._terms[node].meta["attribute"] = value
            else:
                self._call(node)
            if node in self._source.fixed_numbers:
                self._terms[node] = self._values[node]
            for done in (node, *node.all_input_nodes):
                if last_use.get(done, node) is node:
                    del self._values[done]
        self.graph.output(map_arg(output.args[0], self._term))
        for node in self.graph.find_nodes(op="call_function", target=operator.getitem):
            if not (node.users or facts(node).reason):  # a result that nobody reads
                self.graph.erase_node(node)
        return map_arg(output.args[0], self._values.__getitem__)

    def _term(self, node: Any) -> Any:
        """Gives one of Dynamo's values in terms of our nodes, after all updates in place so far."""

        def latest(own: Any) -> Any:
            while own in self._updates:
                own = self._updates[own]
            return own

        return map_arg(self._terms[node], latest)

    def _add(self, op: str, target: Any, name: str, result: Any, *call: Any) -> Any:
        """Adds a node to the captured graph, with the facts of its `result`."""
        added = self.graph.create_node(op, target, name=name)
        added.args, added.kwargs = call or ((), {})  # `create_node` would warn of symbolic sizes
        layout = Layout.of(result) if is_plain(result) else None
        added.meta["facts"] = Facts(layout, storages_of(result))
        return added

    def _call(self, node: Any) -> None:
        """Makes one of Dynamo's calls, and records its operators if it can be looked into."""
        function = _function_of(node, self._source.module)
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        if is_float_input(node) and isinstance(args[0], FakeTensor):  # which holds no value
            self._values[node] = example = node.meta["example_value"]
            if node in self._source.fixed_numbers:
                self._values[node] = example.node.hint
            else:
                self._keep(node, function, NO_PROGRAM, is_barrier=True)
        elif node in self._source.fixed_numbers:
            self._values[node] = function(*args, **kwargs)
        elif function in _WITHOUT_EFFECT and not self._operands(node):
            self._values[node] = self._terms[node] = function(*args, **kwargs)
        elif function is operator.getitem and isinstance(args[0], tuple | list):
            self._values[node] = function(*args)
            items, place = map_arg(node.args, self._term)
            if isinstance(items, torch.fx.Node) or not isinstance(place, int):
                self._keep(node, function, NO_PROGRAM, is_barrier=not isinstance(place, int))
            else:
                self._terms[node] = items[place]
        elif obstacle := self._obstacle(node):
            self._values[node] = function(*args, **kwargs)
            self._keep(node, function, obstacle, is_barrier=True)
        else:
            given = storages_of((args, kwargs))
            with _without_cached_casts(), Recorder() as recorder:
                self._values[node] = function(*args, **kwargs)
            self._add_recorded(node, function, recorder.operations, given)

    def _obstacle(self, node: Any) -> str | None:
        """Says why a call cannot even be looked into."""
        if node.op == "call_module" or isinstance(node.target, torch._ops.HigherOrderOperator):
            return "it is no plain operator"
        if node in self._source.shaped_by_data:
            return "its shape depends on the data"
        is_dual = torch.autograd.forward_ad._current_level >= 0
        if is_dual or torch._C._are_functorch_transforms_active():
            return "it is inside a function transform"
        for tensor, own in self._operands(node):
            if not is_plain(tensor) or facts(own).layout != Layout.of(tensor):
                return "an operand is no plain tensor of known shape, nor a fixed number"
            if tensor.requires_grad and torch.is_grad_enabled():
                return "it needs gradients; for inference, call it under torch.no_grad()"
        return None

    def _operands(self, node: Any) -> list[tuple[Any, Any]]:
        """Gives the arguments that are not fixed: each one's value in this call, and our node for it."""

        def pairs(value: Any, term: Any) -> list[tuple[Any, Any]]:
            if isinstance(term, tuple | list):
                return [pair for each in zip(value, term, strict=True) for pair in pairs(*each)]
            return [(value, term)] if isinstance(term, torch.fx.Node) else []

        reads = node.all_input_nodes
        return pairs([self._values[read] for read in reads], [self._term(read) for read in reads])

    def _add_recorded(
        self, node: Any, function: Any, operations: Sequence[Operation], given: frozenset[object]
    ) -> None:
        """Adds a recorded call as its operators, as the same call, or as a barrier.

        `given` has the storages of its arguments.
        """
        result = self._values[node]
        if isinstance(result, tuple) and all(
            user.target is operator.getitem for user in node.users
        ):
            result = tuple(result)  # nobody asks for its names, such as the `values` of `max`
        nodes = {id(tensor): own for tensor, own in self._operands(node)}
        if effect := hidden_effect(operations, given):
            self._keep(node, function, effect, is_barrier=True)
        elif not operations:
            # Like `contiguous` it may hand back its operand, or like `set_grad_enabled` change a state.
            if id(result) in nodes and not function.__name__.endswith("_"):
                self._terms[node] = nodes[id(result)]
            else:
                self._keep(node, function, NO_PROGRAM, is_barrier=True)
        elif _is_worth_expanding(operations) and _can_replay(operations, set(nodes), result):
            for operation in operations:
                self._add_operation(operation, nodes)
            self._terms[node] = map_aggregate(result, lambda each: nodes.get(id(each)))
        elif any(storages_of(written_by(operation)) & given for operation in operations):
            self._keep(node, function, UPDATES, is_barrier=True)
        else:
            self._keep(node, function, NO_PROGRAM, is_barrier=False)

    def _keep(self, node: Any, function: Any, reason: str, is_barrier: bool) -> None:
        """Adds a call as it is, to be left to PyTorch for this reason."""
        call = map_arg(node.args, self._term), map_arg(node.kwargs, self._term)
        kept = self._add("call_function", function, node.name, self._values[node], *call)
        facts(kept).reason, facts(kept).is_barrier = reason, is_barrier
        if node in self._source.shaped_by_data:
            facts(kept).layout = None
        self._terms[node] = kept

    def _add_operation(self, operation: Operation, nodes: dict[int, Any]) -> None:
        """Adds a node for one ATen operation.

        `nodes` has the node for each tensor by its id, and gains the operation's results.
        """

        def term(value: Any) -> Any:
            return nodes[id(value)] if isinstance(value, torch.Tensor) else value

        target, args, kwargs, result, layouts = operation
        call = map_aggregate(args, term), map_aggregate(kwargs, term)
        added = self._add("call_function", target, operator_name(operation), result, *call)
        facts(added).layout = layouts[0] if layouts else None
        facts(added).is_cast_already = torch._C._is_any_autocast_enabled()
        if written_by(operation):
            facts(added).reason, facts(added).is_barrier = UPDATES, True
        if isinstance(result, tuple | list):
            for place, (item, layout) in enumerate(zip(result, layouts, strict=True)):
                own = self._add(
                    "call_function", operator.getitem, "getitem", item, (added, place), {}
                )
                facts(own).layout, nodes[id(item)] = layout, own
        elif isinstance(result, torch.Tensor):
            if id(result) in nodes:
                self._updates[nodes[id(result)]] = added
            nodes[id(result)] = added


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Has autocast cast each weight anew, so that a recording shows where the result comes from.

    The guards of other threads' functions see this setting, so it changes only if it has to.
    """
    is_caching = torch._C._is_any_autocast_enabled() and torch.is_autocast_cache_enabled()
    if is_caching:
        torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        if is_caching:
            torch.set_autocast_cache_enabled(True)


def _function_of(node: Any, module: Any) -> Callable[..., Any]:
    """Gives what a node calls as a plain function, also if that is a method or a module."""

    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, node.target)(*args, **kwargs)

    if node.op == "call_method":
        method.__name__ = node.target
        return method
    function: Callable[..., Any] = (
        module.get_submodule(node.target) if node.op == "call_module" else node.target
    )
    return function


def _is_worth_expanding(operations: Sequence[Operation]) -> bool:
    """Says whether a call should become its ATen operators, because some of them have a program.

    Views alone are not worth it, unless every operator has one.
    """
    taken = [each for each in operations if operator_name(each).removesuffix("_") in _EXPANDED]
    return len(taken) == len(operations) or not all(each.target.is_view for each in taken)


def _can_replay(operations: Sequence[Operation], known: set[int], result: Any) -> bool:
    """Says whether the operations alone lead from the tensors with the `known` ids to the result."""
    for operation in operations:
        read, made = tensors_in((operation.args, operation.kwargs)), tensors_in(operation.result)
        if not (is_repeatable(operation) and all(id(t) in known and is_plain(t) for t in read)):
            return False
        known.update(map(id, made))
    is_several = type(result) in (
        tuple,
        list,
    )  # of which some may be absent, as attention's weights
    results = [each for each in result if each is not None] if is_several else [result]
    return all(is_plain(each) and id(each) in known for each in results)
