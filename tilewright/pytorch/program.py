"""One graph at one set of shapes, with a kernel or PyTorch's own operators for each region."""

import graphlib
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_arg

from tensor_ir.errors import TilewrightError
from tilewright.pytorch.aliasing import storages_at_barriers
from tilewright.pytorch.capture import facts
from tilewright.pytorch.recording import operator_name
from tilewright.pytorch.report import Row
from tilewright.pytorch.steps import KernelStep, NodeStep, Tensors, difference, layout_of
from tilewright.pytorch.timing import latencies_s

Step = NodeStep | KernelStep
# A kernel is kept up to this multiple of eager's time, since it also saves allocating.
_SLOWEST_KEPT_RATIO = 1.03


class Program:
    """A program runs the steps of a captured graph. Several threads may call it at once."""

    def __init__(self, graph: Any, kernels: Sequence[KernelStep]) -> None:
        *nodes, self._output = graph.nodes
        self._placeholders = [node for node in nodes if node.op == "placeholder"]
        self._attributes = {node: node.meta["attribute"] for node in nodes if node.op == "get_attr"}
        self._left = [node for node in nodes if facts(node).reason]
        self._written = storages_at_barriers(graph)
        self._arrange(kernels)

    def try_kernels(self, arguments: Sequence[Any]) -> list[Row]:
        """Runs each kernel beside eager, keeps those that agree and are not slower, and reports.

        The graph's effects have already happened once, so barriers are skipped and their results
        are made up. PyTorch's operators get no such values, which could be indices out of range.
        """
        if not self.has_kernels:
            return [row for node in self._left for row in _left_rows(node, None)]
        tensors, rows, kept = self._start(arguments), list[Row](), list[KernelStep]()
        timings: dict[str, list[float]] = {}
        made_up = set()
        for step, dead in zip(self._steps, self._dead, strict=True):
            if any(n in made_up or self._written & facts(n).storages for n in step.inputs):
                made_up.update(step.outputs)
            if isinstance(step, KernelStep):
                rows.append(row := _judged(step, tensors, timings))
                if not row.reason:
                    kept.append(step)
            elif not (own := facts(step.node)).reason:
                step.run(tensors)
            elif own.is_barrier or step.node in made_up:
                made_up.add(step.node)
                tensors[step.node] = own.layout and own.layout.stand_in()
                rows += _left_rows(step.node, None)
            else:
                rows += _left_rows(step.node, *latencies_s([partial(step.run, tensors)]))
            for node in dead:
                del tensors[node]
        self._arrange(kept)
        return sorted(rows, key=lambda row: row.match is None)  # the kernels first

    def __call__(self, arguments: Sequence[Any]) -> Any:
        # A call takes a set of buffers for itself, so calls in several threads never share one.
        try:
            buffers = self._idle_buffers.pop()
        except IndexError:
            buffers = self._new_buffers()
        tensors = self._start(arguments)
        for step, own_buffers, dead in zip(self._steps, buffers, self._dead, strict=True):
            step.run(tensors, own_buffers)
            for node in dead:
                del tensors[node]
        self._idle_buffers.append(buffers)
        return map_arg(self._output.args[0], tensors.__getitem__)

    def _start(self, arguments: Sequence[Any]) -> Tensors:
        """Gives the tensors that exist before the first step: the attributes and the arguments."""
        return self._attributes | dict(zip(self._placeholders, arguments, strict=True))

    def _arrange(self, kernels: Sequence[KernelStep]) -> None:
        """Lists the steps in order, and after each the tensors that are then dead.

        All that is left to PyTorch runs, since it may raise. The rest runs if it is needed.
        """
        makers: dict[Any, Step] = {node: kernel for kernel in kernels for node in kernel.outputs}
        needs: dict[Step, list[Step]] = {}
        pending = [*self._output.all_input_nodes, *self._left]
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
        self._steps = _in_graph_order(needs)
        last_use = {
            node: n for n, step in enumerate(self._steps) for node in (*step.outputs, *step.inputs)
        }
        self._dead: list[list[Any]] = [[] for _ in self._steps]
        for node, number in last_use.items():
            if node.op == "call_function" and self._output not in node.users:
                self._dead[number].append(node)
        self._seen = {n for step in self._steps if isinstance(step, NodeStep) for n in step.inputs}
        self._seen.update(self._output.all_input_nodes)
        for kernel in kernels:
            kernel.seen = self._seen
        self.has_kernels = any(isinstance(step, KernelStep) for step in self._steps)
        self._idle_buffers: list[list[Any]] = []

    def _new_buffers(self) -> list[Any]:
        """Gives, for each output of each step, the buffer that holds it or None.

        Tensors that only kernels see get one. A buffer is used again once its tensor is dead.
        """
        buffers, spare, held = [], list[Any](), dict[Any, Any]()
        for step, dead in zip(self._steps, self._dead, strict=True):
            if isinstance(step, KernelStep):
                for node, size_bytes in zip(step.outputs, step.output_bytes(), strict=True):
                    # On a GPU, PyTorch's own allocator uses memory again.
                    if node not in self._seen and layout_of(node).device.type == "cpu":
                        held[node] = _take_buffer(spare, size_bytes)
            buffers.append([held.get(node) for node in step.outputs])
            spare += [held.pop(node) for node in dead if node in held]
        return buffers


def _take_buffer(spare: list[Any], size_bytes: int) -> Any:
    """Takes the latest spare buffer that is large enough, or makes one. Any dtype can view it."""
    for place in reversed(range(len(spare))):
        if len(spare[place]) >= size_bytes:
            return spare.pop(place)
    words = math.ceil(size_bytes / torch.float64.itemsize)
    return torch.empty(words, dtype=torch.float64, device="cpu").view(torch.uint8)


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


def _judged(step: KernelStep, tensors: Tensors, timings: dict[str, list[float]]) -> Row:
    """Compares a kernel with eager in values and in time, and leaves eager's in `tensors`."""
    step.run_eagerly(tensors)
    own, row = dict(tensors), Row(step.region.name, None, step.kernel.match)
    try:
        step.run(own)
    except TilewrightError as error:
        return row._replace(reason=str(error))
    for node in step.outputs:
        if problem := difference(own[node], tensors[node]):
            return row._replace(reason=problem)
    if (key := step.kernel.workload.key) not in timings:
        timings[key] = latencies_s(
            [
                partial(step.run_eagerly, dict(tensors)),
                partial(step.run, step.as_between_kernels(tensors)),
            ]
        )
    eager_s, kernel_s = timings[key]
    return row._replace(
        reason="it is slower" if kernel_s > _SLOWEST_KEPT_RATIO * eager_s else None,
        eager_s=eager_s,
        kernel_s=kernel_s,
    )


def _left_rows(node: Any, eager_s: float | None) -> list[Row]:
    """Gives the report's row for a node that is left to PyTorch, unless it only picks from a tuple."""
    is_pick = node.target is operator.getitem and facts(node.args[0]).layout is None
    return [] if is_pick else [Row(operator_name(node), facts(node).reason, None, eager_s)]
