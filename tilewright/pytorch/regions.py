"""Divides a captured graph into regions, each of which becomes one compiled model.

    conv, relu, sort, conv, add   becomes   [conv, relu], sort, [conv, add]

A region is as large as it can be: it ends only at a barrier, or where it would have to wait for an
operator that stays with PyTorch. A view belongs to no region. Each region that reads it has its own,
and PyTorch makes one for whoever else does, so that it shares its source's memory as in eager.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from model_graph.model import ModelGraph
from model_graph.nodes import UnsupportedError, Value
from tilewright.pytorch.aliasing import shares_memory, storages_at_barriers, stretches
from tilewright.pytorch.aten.operators import GATHERS, OPERATORS
from tilewright.pytorch.capture import facts, ranges_of
from tilewright.pytorch.constants import constants_in
from tilewright.pytorch.eager import nodes_between
from tilewright.pytorch.recording import operator_name
from tilewright.pytorch.translation import Translation, give_reasons
from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.sizing import Sizing


class _Stretch(NamedTuple):
    """What all the regions between two barriers have in common."""

    constants: set[Any]
    views: set[Any]  # those that have a program
    dead: set[Any]  # nothing that runs needs these
    device: Any


class Region:
    """A region is some computing nodes, its `members`, with the views that they read."""

    def __init__(self, members: Sequence[Any], stretch: _Stretch) -> None:
        self.members, self._stretch = members, stretch
        inside, sources = set(members), set()
        pending = [read for node in members for read in node.all_input_nodes]
        while pending:
            if (node := pending.pop()) not in stretch.views:
                sources.add(node)
            elif node not in inside:
                inside.add(node)
                pending += node.all_input_nodes
        self._nodes, sources = sorted(inside), sources - inside
        self.inputs = sorted(sources - stretch.constants)
        self._constants = nodes_between((), list(sources & stretch.constants))
        self.weights = [node for node in self._constants if facts(node).is_weight]
        seen = set[Any]()  # from outside, as they are or through a view
        for node in reversed(self._nodes):
            users = node.users.keys() - stretch.dead
            if users - inside or users & seen & stretch.views:
                seen.add(node)
        self.outputs = [node for node in members if node in seen]

    @property
    def name(self) -> str:
        """Names it after its first node and its operators, like "addmm_3 (addmm*2+relu)"."""
        counts = Counter(operator_name(node).strip("_") for node in _calls(self.members))
        operators = (name if count == 1 else f"{name}*{count}" for name, count in counts.items())
        return f"{self.members[0].name} ({'+'.join(operators)})"

    def graph(self, elements: Callable[[Value], Array]) -> ModelGraph:
        """Translates the region. Its model's tensors are named after their nodes."""
        translation = Translation(self._stretch.constants, self._stretch.device)
        translation.note_repeats(self._constants)
        for node in self._nodes:
            translation.add(node)
        inputs = {node.name: value for node, value in translation.inputs.items()}
        outputs = {node.name: translation.output(node) for node in self.outputs}
        first, network = self.members[0], translation.network
        sizing = Sizing.of(ranges_of(first.graph).sizing.dims, network.conditions)
        if sizing.nearest({}) is None:
            raise UnsupportedError("no sizes suit all its operators")
        return ModelGraph(first.name, network, inputs, outputs, elements, sizing)

    def halves(self) -> list["Region"]:
        """Gives two regions that do the same in turn, or none if it has a single operator."""
        calls = _calls(self.members)
        cut = self.members.index(calls[len(calls) // 2])
        parts = (self.members[:cut], self.members[cut:]) if cut else ()
        return [Region(members, self._stretch) for members in parts]


def _calls(nodes: Iterable[Any]) -> list[Any]:
    """Leaves out the nodes that only pick from the results of the call before them."""
    return [node for node in nodes if node.target is not operator.getitem]


def find_regions(graph: Any, device: Any) -> list[Region]:
    """Gives the regions on a device, and a reason to each node that PyTorch must run in every call."""
    regions, written = [], storages_at_barriers(graph)
    for nodes in stretches(graph):
        constants = constants_in(nodes, written)
        give_reasons([node for node in nodes if node not in constants], constants, device)
        dead = _dead_nodes(nodes, constants)
        taken = [n for n in nodes if not (facts(n).reason or n in constants or n in dead)]
        stretch = _Stretch(constants, _views(taken), dead, device)
        regions += [Region(members, stretch) for members in _levels(nodes, set(taken), stretch)]
    return regions


def _dead_nodes(nodes: Sequence[Any], constants: set[Any]) -> set[Any]:
    """Finds the nodes that need not run. One that may raise an error runs even if nobody reads it."""
    dead = set[Any]()
    for node in reversed(nodes):
        own, name = facts(node), operator_name(node)
        is_opaque = node.all_input_nodes and name not in OPERATORS and name != "getitem"
        if not dead.issuperset(node.users):
            if node in constants:
                own.reason = None
        elif is_opaque or name in GATHERS:
            own.reason = own.reason or "nobody reads it, but it may raise an error"
        elif not own.reason:
            dead.add(node)
    return dead


def _views(taken: Sequence[Any]) -> set[Any]:
    """Gives the nodes that only rename elements. A pick from several results counts as their call does."""
    views = set()
    for node in taken:
        if node.args[0] in views if node.target is operator.getitem else shares_memory(node):
            views.add(node)
    return views


def _levels(nodes: Sequence[Any], taken: set[Any], stretch: _Stretch) -> list[list[Any]]:
    """Groups the computing nodes by how often the way to them passes from a region to PyTorch."""
    # At even turns PyTorch runs, and at odd ones a region. The stretch's inputs are there at turn 0.
    turns, levels = defaultdict[Any, int](int), defaultdict(list)
    for node in nodes:
        turn = max((turns[read] for read in node.all_input_nodes), default=0)
        if node not in taken:
            turn += turn % 2
        elif node not in stretch.views:
            turn += 1 - turn % 2
            levels[turn].append(node)
        turns[node] = turn
    return [levels[turn] for turn in sorted(levels)]
