"""The entry point. Dynamo hands over each graph, and each set of shapes gets its own program."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from tensor_ir.errors import TargetError
from tilewright.pytorch import cache, judging, report
from tilewright.pytorch.aliasing import remove_private_updates
from tilewright.pytorch.capture import Source, capture
from tilewright.pytorch.constants import detach_fills, mark_weights
from tilewright.pytorch.devices import device_of, made_current, target_of
from tilewright.pytorch.options import Options
from tilewright.pytorch.program import Compilation, Program
from tilewright.pytorch.tensors import is_plain
from tilewright.pytorch.weights import is_weight
from tuner.collector import collector_paused

# The graphs of one model share a budget, and so one Options. The key is the id of the dict that
# torch.compile was given, and the dict is kept here so that its id is not used again.
_shared: dict[int, tuple[object, Options]] = {}
# First calls take turns, since each times its regions. Calls at known shapes never wait for them.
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
        return program(arguments) if program.regions else self._source.module(*arguments)

    @collector_paused()  # a full collection would walk all that Dynamo has just made
    def _first_call(self, key: object, arguments: Sequence[Any]) -> Any:
        """Runs the graph eagerly and returns that result, after making a program for later calls."""
        # The graph may change an argument's shape in place, which leaves these views as they are.
        samples = [a.detach() if is_plain(a) and not is_weight(a) else a for a in arguments]
        shapes = [tuple(a.shape) for a in samples if is_plain(a) and not is_weight(a)]
        graph, result = capture(self._source, arguments)
        remove_private_updates(graph)
        detach_fills(graph)
        mark_weights(graph, arguments)
        device = device_of(arguments)
        with torch.no_grad(), torch.autocast(device.type, enabled=False), made_current(device):
            try:
                compilation = self._compilation(graph, samples, device)
            except TargetError as error:
                compilation = Compilation([], [], [report.Row("the whole graph", str(error))])
            program = Program(graph, compilation)
            program.pack(arguments)
        self._programs[key] = program
        if len(self._programs) > self._options.max_shapes:
            self._programs.popitem(last=False)
        report.latest.append(report.GraphReport(shapes, compilation.rows))
        if self._options.report:
            print(report.latest[-1], file=sys.stderr)
        return result

    def _compilation(self, graph: Any, samples: Sequence[Any], device: Any) -> Compilation:
        """Takes a captured graph's regions from the cache, or else compiles them and puts them there."""
        options, digest = self._options, cache.graph_digest(graph)
        target = target_of(device, options.threads)
        tunes = not self._programs and (options.seconds or 0) > 0
        path = cache.path_for(digest, target, options)
        found = None if tunes else cache.read(path)
        if found and found.slower:
            kept, found = (
                len(found.regions),
                judging.timed_again(found, graph, samples, options.precision),
            )
            if len(found.regions) > kept:
                cache.write(path, found)
        if found and not found.served:
            return found
        from tilewright.pytorch import compiling  # here, since it takes long to import

        if not (found and compiling.is_still_served(found, options, target)):
            found = compiling.compile_regions(graph, samples, device, target, options, tunes)
            if found.is_checked:  # or a warm-up on `torch.empty` would slow all later processes
                cache.write(cache.path_for(digest, target, options) if tunes else path, found)
        if options.tune_on_miss:
            compiling.queue_misses(found, options, target)
        return found


def _shape_of(argument: Any) -> object:
    """Gives what of an argument a program depends on: a tensor's shape and strides, or a number."""
    return (argument.shape, argument.stride()) if isinstance(argument, torch.Tensor) else argument
