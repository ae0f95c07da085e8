"""The entry point. Dynamo hands over each graph, and each set of shapes gets its own program."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from search_space.entries import Entry
from search_space.errors import TargetError
from search_space.network.nodes import UnsupportedError
from search_space.task import AnyTarget, resolve_target
from search_space.workload import Workload
from tilewright.pytorch import report
from tilewright.pytorch.capture import capture, is_update
from tilewright.pytorch.layouts import choose_turned
from tilewright.pytorch.options import Options
from tilewright.pytorch.program import Program
from tilewright.pytorch.steps import KernelStep
from tilewright.pytorch.translation import Translation
from tuner.kernels import Kernel

# By the id of the dict that torch.compile was given, which stays alive here: its graphs share a budget.
_shared: dict[int, tuple[object, Options]] = {}


def backend(
    module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    parsed = _shared.setdefault(id(options), (options, Options.parse(options)))[1]
    return _Graph(module, parsed).__call__


class _Graph:
    def __init__(self, module: Any, options: Options) -> None:
        self._module, self._options = module, options
        examples = [
            n.meta.get("example_value") for n in module.graph.nodes if n.op == "placeholder"
        ]
        # Dynamo's guards have fixed all else, such as dtypes, devices and the need for gradients.
        self._varying = [place for place, example in enumerate(examples) if _is_symbolic(example)]
        self._tensors = [
            place for place, example in enumerate(examples) if isinstance(example, torch.Tensor)
        ]
        self._programs: dict[
            object, Program | None
        ] = {}  # the last used last; None leaves it to PyTorch
        self._updated: list[int] = []
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        key = torch.is_grad_enabled(), *(_shape_of(arguments[place]) for place in self._varying)
        tensors = [arguments[place] for place in self._tensors]
        with self._lock:
            if key not in self._programs:
                return self._first_call(key, arguments, tensors)
            program = self._programs[key] = self._programs.pop(key)
        if program is None or self._updates_an_alias(tensors):
            return self._module(*arguments)
        return program(tensors)

    def _updates_an_alias(self, tensors: Sequence[Any]) -> bool:
        if not self._updated:
            return False
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return any(storages.count(storages[place]) > 1 for place in self._updated)

    def _first_call(self, key: object, arguments: Sequence[Any], tensors: Sequence[Any]) -> Any:
        try:
            program: Program | None = self._compiled(arguments, tensors)
            assert program
            result, rows = program.first_call(tensors), program.rows
        except UnsupportedError as error:
            program, result, rows = (
                None,
                self._module(*arguments),
                [report.Row("the whole graph", str(error))],
            )
        self._programs[key] = program
        if len(self._programs) > self._options.max_shapes:
            del self._programs[next(iter(self._programs))]
        report.latest.append(
            report.GraphReport([tuple(t.shape) for t in tensors if not _is_weight(t)], rows)
        )
        if self._options.report:
            print(report.latest[-1], file=sys.stderr)
        return result

    def _compiled(self, arguments: Sequence[Any], tensors: Sequence[Any]) -> Program:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise UnsupportedError(
                "it needs gradients; for inference, call it under torch.no_grad()"
            )
        target, traced = self._target(tensors), capture(self._module, arguments)
        placeholders = [node for node in traced.graph.nodes if node.op == "placeholder"]
        self._updated = [
            placeholders.index(node.args[0]) for node in traced.graph.nodes if is_update(node)
        ]
        if self._updates_an_alias(tensors):
            raise UnsupportedError("it updates an input that shares its memory with another")
        weights = {
            node
            for n, node in enumerate(placeholders)
            if _is_weight(tensors[n]) and n not in self._updated
        }
        translation, known = Translation(traced.graph, weights), dict[str, Kernel]()

        def kernels_for(workloads: list[Workload]) -> list[Kernel]:
            missing = {
                workload.key: workload for workload in workloads if workload.key not in known
            }
            known.update(
                zip(missing, self._options.look_up(list(missing.values()), target), strict=True)
            )
            return [known[workload.key] for workload in workloads]

        turned = choose_turned(translation.regions, kernels_for)
        entries = [Entry(region.written(turned).workload) for region in translation.regions]
        if not self._programs and self._options.tune(entries, target):
            known.clear()
        kernels = kernels_for([entry.workload for entry in entries])
        self._options.queue(
            [e for e, kernel in zip(entries, kernels, strict=True) if not kernel.checked], target
        )
        steps = [
            KernelStep(region, turned, k)
            for region, k in zip(translation.regions, kernels, strict=True)
        ]
        return Program(traced, steps, translation.reasons)

    def _target(self, tensors: Sequence[Any]) -> AnyTarget:
        devices = {tensor.device.type for tensor in tensors}
        if devices not in ({"cpu"}, {"cuda"}):
            raise UnsupportedError(
                f"its tensors are on {' and '.join(sorted(devices)) or 'no device'}"
            )
        (kind,) = devices
        if any(
            type(t) not in (torch.Tensor, torch.nn.Parameter) or t.layout != torch.strided
            for t in tensors
        ):
            raise UnsupportedError("it has tensors that are not plain and dense")
        if torch.is_autocast_enabled(kind):
            raise UnsupportedError("autocast is on; convert the model instead")
        try:
            return resolve_target(
                kind, self._options.threads or torch.get_num_threads() if kind == "cpu" else None
            )
        except TargetError as error:
            raise UnsupportedError(str(error)) from None


def _is_weight(tensor: Any) -> bool:
    """A parameter, or a buffer, which Dynamo marks."""
    return isinstance(tensor, torch.nn.Parameter) or bool(
        getattr(tensor, "_dynamo_static_input_type", None)
    )


def _is_symbolic(example: Any) -> bool:
    if not isinstance(example, torch.Tensor):
        return True
    return not all(isinstance(size, int) for size in (*example.shape, *example.stride()))


def _shape_of(argument: Any) -> object:
    return (argument.shape, argument.stride()) if isinstance(argument, torch.Tensor) else argument
