"""One graph at some shapes or ranges: its compiled regions, and PyTorch's own operators between them."""

import graphlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.pytorch.capture import ranges_of, sizes_in
from tilewright.pytorch.eager import POINT, NodeStep, Tensors, dead_after, filled_in
from tilewright.pytorch.report import Row
from tilewright.pytorch.steps import CompiledRegion, RegionStep

Step = NodeStep | RegionStep


class Compilation(NamedTuple):
    """A compilation is all that compiling a captured graph has found, as plain data."""

    regions: Sequence[CompiledRegion]
    # The nodes that PyTorch runs even if nobody reads them, since they may raise an error.
    left: Sequence[str]
    rows: list[Row]
    # With a server: the `Entry` of each workload, and the schedule that the server had for it or None.
    served: Sequence[tuple[Any, Any]] = ()
    # The regions that are right but were slower than eager, each with the place of its row.
    slower: Sequence[tuple[CompiledRegion, int]] = ()
    is_checked: bool = True  # False if the first call's values said nothing about some region


class Program:
    """A program runs the steps of a captured graph. Several threads may call it at once."""

    def __init__(self, graph: Any, compilation: Compilation) -> None:
        *nodes, self._output = graph.nodes
        named = {node.name: node for node in nodes}
        self._given, self._gives_sizes = Given(graph), bool(sizes_in(self._output))
        self.regions = [RegionStep(compiled, named) for compiled in compilation.regions]
        needed = [*self._output.all_input_nodes, *(named[name] for name in compilation.left)]
        self._steps = _in_graph_order(_steps_for(needed, self.regions))
        self._dead = dead_after(self._steps, set(self._output.all_input_nodes))

    def pack(self, arguments: Sequence[Any]) -> None:
        """Packs the weights among the arguments, so that the next call need not."""
        tensors = self._given.tensors(arguments)
        for region in self.regions:
            region.model_for(tensors)

    def __call__(self, arguments: Sequence[Any]) -> Any:
        tensors = self._given.tensors(arguments)
        for step, dead in zip(self._steps, self._dead, strict=True):
            step.run(tensors)
            for node in dead:
                del tensors[node]
        return filled_in(self._output.args[0], tensors, self._gives_sizes)


class Given:
    """The nodes of a graph that exist before its first step: its attributes and its arguments.

    With them comes the value of each dim.
    """

    def __init__(self, graph: Any) -> None:
        self._placeholders = list(graph.find_nodes(op="placeholder"))
        self._ranges = ranges_of(graph)
        self._attributes = {
            node: node.meta["attribute"] for node in graph.find_nodes(op="get_attr")
        }

    def tensors(self, arguments: Sequence[Any]) -> Tensors:
        tensors = dict(zip(self._placeholders, arguments, strict=True))
        tensors.update(self._attributes)
        tensors[POINT] = self._ranges.point(arguments)
        return tensors


def _steps_for(needed: Sequence[Any], regions: Sequence[RegionStep]) -> dict[Step, list[Step]]:
    """Gives the steps that make the needed nodes, each with those that it waits for."""
    makers: dict[Any, Step] = {node: region for region in regions for node in region.outputs}
    needs: dict[Step, list[Step]] = {}
    pending = list(needed)
    while pending:
        node = pending.pop()
        if (
            node.op == "call_function"
            and (step := makers.setdefault(node, NodeStep(node))) not in needs
        ):
            needs[step] = []
            pending += step.inputs
    for step, sources in needs.items():
        sources += [makers[node] for node in step.inputs if node in makers]
    return needs


def _in_graph_order(needs: dict[Step, list[Step]]) -> list[Step]:
    """Orders the steps as near to the model's own order as they can be.

    That keeps few tensors alive. No region spans a barrier, so it also keeps each step on its own
    side of every barrier.
    """
    sorter, ordered, ready = graphlib.TopologicalSorter(needs), list[Step](), list[Step]()
    sorter.prepare()
    while sorter.is_active():
        ready = sorted(
            [*ready, *sorter.get_ready()], key=lambda step: max(step.outputs), reverse=True
        )
        ordered.append(ready.pop())
        sorter.done(ordered[-1])
    return ordered
