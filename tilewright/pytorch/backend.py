"""The entry point. Dynamo hands over each graph, and each set of shapes gets its own program."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from tensor_ir.entries import Entry
from tensor_ir.errors import TargetError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.workload import Workload
from tilewright.pytorch import report
from tilewright.pytorch.aliasing import remove_private_updates, storages_at_barriers
from tilewright.pytorch.capture import Source, capture, facts
from tilewright.pytorch.layouts import choose_channels_last
from tilewright.pytorch.options import Options
from tilewright.pytorch.program import Program
from tilewright.pytorch.steps import KernelStep
from tilewright.pytorch.tensors import is_plain
from tilewright.pytorch.translation import Region, translate
from tilewright.pytorch.weights import is_weight
from tuner.kernels import Kernel

# The graphs of one model share a budget, and so one Options. The key is the id of the dict that
# torch.compile was given, and the dict is kept here so that its id is not used again.
_shared: dict[int, tuple[object, Options]] = {}
# First calls take turns, since each times its kernels. Calls at known shapes never wait for them.
_first_calls = threading.RLock()


def _unlock_in_child() -> None:
    """Gives a forked child a new lock, since the thread that held the old one is not there."""
    global _first_calls
    _first_calls = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Gives the function that PyTorch calls in place of one of Dynamo's graphs.

    `mode` names a preset of PyTorch's default backend, and makes no difference to this one.
    """
    parsed = _shared.setdefault(id(options), (options, Options.parse(options)))[1]
    return _Graph(module, parsed).__call__


class _Graph:
    """Runs one of Dynamo's graphs, with a program for each of its latest sets of shapes."""

    def __init__(self, module: Any, options: Options) -> None:
        self._source, self._options = Source(module), options
        self._programs: OrderedDict[object, Program] = OrderedDict()  # the last used last

    def __call__(self, *arguments: Any) -> Any:
        shapes = (_shape_of(arguments[place]) for place in self._source.varying)
        key = torch.is_grad_enabled(), *shapes
        if (program := self._programs.get(key)) is None:
            with _first_calls:
                if (program := self._programs.get(key)) is None:
                    return self._first_call(key, arguments)
        with suppress(KeyError):  # another thread has just dropped it
            self._programs.move_to_end(key)
        return program(arguments) if program.has_kernels else self._source.module(*arguments)

    def _first_call(self, key: object, arguments: Sequence[Any]) -> Any:
        """Runs the graph eagerly and returns that result, after making a program for later calls."""
        # The graph may change an argument's shape in place, which leaves these views as they are.
        samples = [a.detach() if is_plain(a) and not is_weight(a) else a for a in arguments]
        shapes = [tuple(a.shape) for a in samples if is_plain(a) and not is_weight(a)]
        graph, result = capture(self._source, arguments)
        device_type = "cuda" if any(is_plain(a) and a.is_cuda for a in arguments) else "cpu"
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            try:
                kernels, rows = self._kernels(graph, arguments, device_type), []
            except TargetError as error:
                kernels, rows = [], [report.Row("the whole graph", str(error))]
            program = Program(graph, kernels)
            rows += program.try_kernels(samples)
        self._programs[key] = program
        if len(self._programs) > self._options.max_shapes:
            self._programs.popitem(last=False)
        report.latest.append(report.GraphReport(shapes, rows))
        if self._options.report:
            print(report.latest[-1], file=sys.stderr)
        return result

    def _kernels(self, graph: Any, arguments: Sequence[Any], device_type: str) -> list[KernelStep]:
        """Gives a kernel's step for each region of a captured graph that has a program."""
        remove_private_updates(graph)
        written = storages_at_barriers(graph)
        weights = {
            node
            for node, argument in zip(graph.find_nodes(op="placeholder"), arguments, strict=True)
            if is_weight(argument) and written.isdisjoint(facts(node).storages)
        }
        if not (regions := translate(graph, weights, device_type)):
            return []
        threads = self._options.threads or torch.get_num_threads()
        target = resolve_target(device_type).preferring_threads(threads)
        return self._steps_for(regions, target)

    def _steps_for(self, regions: Sequence[Region], target: BaseTarget) -> list[KernelStep]:
        """Chooses the layouts, tunes if this is the graph's first shape, and looks the kernels up."""
        known: dict[str, Kernel] = {}

        def kernels_for(workloads: list[Workload]) -> list[Kernel]:
            missing = {
                workload.key: workload for workload in workloads if workload.key not in known
            }
            known.update(
                zip(missing, self._options.look_up(list(missing.values()), target), strict=True)
            )
            return [known[workload.key] for workload in workloads]

        with_channels_last = choose_channels_last(regions, kernels_for)
        entries = [Entry(region.written(with_channels_last).workload) for region in regions]
        if not self._programs and self._options.tune(entries, target):
            known.clear()
        kernels = kernels_for([entry.workload for entry in entries])
        self._options.queue(
            [e for e, kernel in zip(entries, kernels, strict=True) if not kernel.checked], target
        )
        pairs = zip(regions, kernels, strict=True)
        return [KernelStep(region, with_channels_last, kernel) for region, kernel in pairs]


def _shape_of(argument: Any) -> object:
    """Gives what of an argument a program depends on: a tensor's shape and strides, or a number."""
    return (argument.shape, argument.stride()) if isinstance(argument, torch.Tensor) else argument
