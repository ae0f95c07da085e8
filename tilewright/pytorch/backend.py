"""The entry point. Dynamo hands over each graph, which gets one program for the ranges of its sizes.

If no ranges can stand for them, each set of shapes gets its own.
"""

import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._guards import CompileContext

from tilewright.pytorch import background, report
from tilewright.pytorch.capture import Source, capture, ranges_of
from tilewright.pytorch.floats import fix_steady_floats
from tilewright.pytorch.options import Options
from tilewright.pytorch.program import Compilation, Program
from tilewright.pytorch.ranges import Ranges
from tilewright.pytorch.requests import Request, refused
from tilewright.pytorch.templates import template_of
from tilewright.pytorch.tensors import is_plain
from tilewright.pytorch.weights import are_familiar, is_weight, release_packings
from tuner.collector import collector_paused

logger = logging.getLogger("tilewright")

# A program makes room for another only after its graph has had so many calls without it, for each
# one that it keeps. So shapes that come round in turn never push each other out.
_IDLE_CALLS_EACH = 4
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
    with collector_paused():
        return _Graph(module, example_inputs, parsed).__call__


class _Graph:
    """Runs one of Dynamo's graphs. Only a model's first call waits for a program to be compiled."""

    def __init__(self, module: Any, example_inputs: Sequence[Any], options: Options) -> None:
        if attempt := CompileContext.current_compile_id():
            fix_steady_floats(module, attempt)
        self._source, self._options = Source(module), options
        self._template = template_of(self._source, example_inputs)
        is_familiar = are_familiar([each for each in example_inputs if is_weight(each)])
        self._is_first = not (attempt and attempt.frame_compile_id and is_familiar)
        self._ranged: list[tuple[Ranges, Program]] = []  # the widest last
        self._fixed: dict[object, Program] = {}  # by the arguments' shapes
        self._calls, self._last_uses = itertools.count(), dict[object, int]()
        self._build: background.Build | None = None

    def __call__(self, *arguments: Any) -> Any:
        if (program := self._program_for(arguments)) is None and not self._is_held_up():
            with _first_calls:
                if (program := self._program_for(arguments)) is None and not self._is_held_up():
                    return self._first_call(arguments)
        if program is None or not program.regions:
            return self._source.module(*arguments)
        return program(arguments)

    def _program_for(self, arguments: Sequence[Any]) -> Program | None:
        for ranges, program in self._ranged:
            if ranges.point(arguments) is not None:
                return program
        key, now = self._key(arguments), next(self._calls)
        if found := self._fixed.get(key):
            self._last_uses[key] = now
        return found

    def _key(self, arguments: Sequence[Any]) -> object:
        return torch.is_grad_enabled(), *(_shape_of(arguments[n]) for n in self._source.varying)

    def _is_held_up(self) -> bool:
        """Says whether a new program would have to wait for a build that is running."""
        is_building = self._build is not None and self._build.is_running
        return is_building or not (self._is_first or background.has_room())

    @collector_paused()  # a full collection would walk all that Dynamo has just made
    def _first_call(self, arguments: Sequence[Any]) -> Any:
        """Runs the graph eagerly and returns that result, after seeing to a program for later calls."""
        # The graph may change an argument's shape in place, which leaves these views as they are.
        samples = [a.detach() if is_plain(a) and not is_weight(a) else a for a in arguments]
        widest = self._ranged[-1][0] if self._ranged else Ranges()
        if self._template and (graph := self._template.covering(widest, arguments)):
            result = self._source.module(*arguments)
        elif self._made_room():
            graph, result = capture(self._source, arguments)
        else:
            return self._source.module(*arguments)
        request = Request(graph, samples, self._options, may_tune=self._is_first)
        shapes = [tuple(a.shape) for a in samples if is_plain(a) and not is_weight(a)]
        weights = [
            weight.const_data_ptr()
            for weight in arguments
            if is_weight(weight) and is_plain(weight)
        ]
        keep = partial(self._keep, graph, self._key(samples), shapes)
        if self._is_first or not request.may_be_forked:
            keep(request.compilation(), ()).pack(samples)
            self._is_first = False
        elif found := request.cached():
            keep(found, weights)
        else:
            try:
                self._build = background.Build(request.compilation, partial(keep, weights=weights))
            except OSError as error:
                keep(error, ())
        return result

    def _made_room(self) -> bool:
        """Says whether there is room for another set of shapes, if need be by dropping an idle one."""
        if len(self._fixed) < self._options.max_shapes:
            return True
        oldest, used = min(self._last_uses.copy().items(), key=lambda item: item[1])
        if next(self._calls) - used < _IDLE_CALLS_EACH * self._options.max_shapes:
            return False
        self._fixed.pop(oldest, None)
        del self._last_uses[oldest]
        return len(self._fixed) < self._options.max_shapes

    def _keep(
        self,
        graph: Any,
        key: object,
        shapes: list[tuple[int, ...]],
        found: Compilation | Exception,
        weights: Sequence[int],
    ) -> Program:
        """Makes the program that later calls run. Older packings of `weights`, by address, are let go."""
        if isinstance(found, Exception):
            logger.warning("PyTorch runs a graph that could not be compiled: %s", found)
        compilation = refused(found) if isinstance(found, Exception) else found
        program, ranges = Program(graph, compilation), ranges_of(graph)
        if program.regions:
            release_packings(weights)
        if ranges.dims:  # narrower ones stay in use only if this one is left to PyTorch
            self._ranged = [*([] if program.regions else self._ranged), (ranges, program)]
        else:
            self._last_uses[key], self._fixed[key] = next(self._calls), program
        report.latest.append(made := report.GraphReport(shapes, compilation.rows))
        if self._options.report:
            print(made, file=sys.stderr)
        return program


def _shape_of(argument: Any) -> object:
    """Gives what of an argument a program depends on: a tensor's shape and strides, or a number."""
    return (argument.shape, argument.stride()) if isinstance(argument, torch.Tensor) else argument
