"""One graph at one set of shapes. Its first call decides, for each region, between the kernel and PyTorch."""

import graphlib
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.fx.node import map_arg

from search_space.errors import TilewrightError
from tilewright.pytorch.capture import is_update, operator_name
from tilewright.pytorch.report import Row
from tilewright.pytorch.steps import KernelStep, NodeStep, Tensors, difference
from tilewright.pytorch.timing import latencies_s
from tilewright.pytorch.weights import Watch

Step = NodeStep | KernelStep
_NOISE = 1.03  # a kernel may seem this much slower, since it also saves allocating


class Program:
    def __init__(self, module: Any, kernels: Sequence[KernelStep], reasons: dict[Any, str]) -> None:
        nodes, self._reasons = list(module.graph.nodes), reasons
        self._placeholders = [node for node in nodes if node.op == "placeholder"]
        self._attributes = {
            node: attrgetter(node.target)(module) for node in nodes if node.op == "get_attr"
        }
        self._output, self._updates = (
            nodes[-1],
            [NodeStep(node) for node in nodes if is_update(node)],
        )
        self._arrange(kernels)
        self.rows: list[Row] = []

    def first_call(self, arguments: Sequence[Any]) -> Any:
        """Its result is eager's own."""
        tensors, kept = self._start(arguments), list[KernelStep]()
        timings: dict[str, list[float]] = {}
        for step, dead in zip(self._steps, self._dead, strict=True):
            if isinstance(step, KernelStep):
                self.rows.append(row := _judged(step, tensors, timings))
                kept += [] if row.reason else [step]
            else:
                step.run(tensors)
                if step.node in self._reasons and step not in self._updates:
                    (eager_s,) = latencies_s([partial(step.run, tensors)])
                    self.rows.append(
                        Row(operator_name(step.node), self._reasons[step.node], None, eager_s)
                    )
            for node in dead:
                del tensors[node]
        self._arrange(kept)
        self._watch = Watch([arguments[place] for place in self._weights])
        return self._finish(tensors)

    def __call__(self, arguments: Sequence[Any]) -> Any:
        if self._watch.has_changed(weights := [arguments[place] for place in self._weights]):
            for kernel in self._kernels:
                kernel.unbind()
            self._watch = Watch(weights)
        try:
            rooms = self._idle_rooms.pop()
        except IndexError:
            rooms = self._new_rooms(arguments[0].device)
        tensors = self._start(arguments)
        for step, room, dead in zip(self._steps, rooms, self._dead, strict=True):
            step.run(tensors, room)
            for node in dead:
                del tensors[node]
        self._idle_rooms.append(rooms)
        return self._finish(tensors)

    def _start(self, arguments: Sequence[Any]) -> Tensors:
        return self._attributes | dict(zip(self._placeholders, arguments, strict=True))

    def _finish(self, tensors: Tensors) -> Any:
        """With the strides that eager would give, which the caller may rely on."""

        def result(node: Any) -> Any:
            tensor, example = tensors[node], node.meta.get("val")
            if (
                not isinstance(example, torch.Tensor)
                or tensor.stride() == example.stride()
                or 0 in example.stride()
            ):
                return tensor
            return tensor.new_empty_strided(example.shape, example.stride()).copy_(tensor)

        return map_arg(self._output.args[0], result)

    def _arrange(self, kernels: Sequence[KernelStep]) -> None:
        """The steps that the results need, in order, and after each the tensors that are then dead."""
        makers: dict[Any, Step] = {node: kernel for kernel in kernels for node in kernel.outputs}
        needs: dict[Step, list[Step]] = {}
        pending = [
            *self._output.all_input_nodes,
            *(node for update in self._updates for node in update.inputs),
        ]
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
        self._steps = [*_in_graph_order(needs), *self._updates]
        last_use = {
            node: n for n, step in enumerate(self._steps) for node in (*step.outputs, *step.inputs)
        }
        self._dead: list[list[Any]] = [[] for _ in self._steps]
        for node, number in last_use.items():
            if node.op == "call_function" and self._output not in node.users:
                self._dead[number].append(node)
        self._kernels, self._idle_rooms = kernels, list[list[Any]]()
        used = {node for kernel in kernels for node in kernel.constants}
        self._weights = [place for place, node in enumerate(self._placeholders) if node in used]

    def _new_rooms(self, device: Any) -> list[Any]:
        """Memory for the tensors that only kernels see. Each place is used again once its tensor is dead."""
        seen = {node for step in self._steps if isinstance(step, NodeStep) for node in step.inputs}
        seen.update(self._output.all_input_nodes)
        rooms, spare, held = [], list[Any](), dict[Any, Any]()
        for step, dead in zip(self._steps, self._dead, strict=True):
            for node, size in (
                zip(step.outputs, step.output_bytes(), strict=True)
                if isinstance(step, KernelStep)
                else ()
            ):
                if (
                    node not in seen and device.type == "cpu"
                ):  # PyTorch's own allocator does this for a GPU
                    fitting = [place for place, room in enumerate(spare) if len(room) >= size]
                    held[node] = (
                        spare.pop(fitting[-1]) if fitting else torch.empty(size, dtype=torch.uint8)
                    )
            rooms.append([held.get(node) for node in step.outputs])
            spare += [held.pop(node) for node in dead if node in held]
        return rooms


def _in_graph_order(needs: dict[Step, list[Step]]) -> list[Step]:
    """As near to the model's own as it can be, which keeps few tensors alive."""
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
    """It leaves eager's results in `tensors`."""
    step.run_eagerly(tensors)
    own, row = dict(tensors), Row(step.region.name, None, step.kernel.match)
    try:
        step.run(own)
    except TilewrightError as error:
        return row._replace(reason=str(error))
    if problem := next(
        filter(None, (difference(own[node], tensors[node]) for node in step.outputs)), None
    ):
        return row._replace(reason=problem)
    if (key := step.kernel.workload.key) not in timings:
        timings[key] = latencies_s(
            [partial(step.run_eagerly, dict(tensors)), partial(step.run, step.ready(tensors))]
        )
    eager_s, kernel_s = timings[key]
    return row._replace(
        reason="it is slower" if kernel_s > _NOISE * eager_s else None,
        eager_s=eager_s,
        kernel_s=kernel_s,
    )
