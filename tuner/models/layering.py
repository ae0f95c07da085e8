"""Cuts a model's graph into layers, and writes each as a workload."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from db.results import Results
from model_graph.grouping import Group
from model_graph.joins import Join, apart, possible_joins, with_joins
from model_graph.layouts import usual_channels_last
from model_graph.model import ModelGraph
from model_graph.nodes import Kind
from model_graph.origins import layer_name
from model_graph.passes import simplified_groups
from model_graph.writing import Fused, check_precision, write_group
from tensor_ir.errors import WorkloadError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tuner.models.building import Compiled
from tuner.models.layers import Layer

JOINING_ROUNDS = 2  # the second makes one layer of three or four
_LEAST_SHARED_BYTES = 2**19  # less than this stays in a core's cache from one layer to the next


class Layering:
    """A layering has the `groups` that the rules make of a graph, and the layout of each image."""

    def __init__(self, graph: ModelGraph, precision: str) -> None:
        self._graph, self._precision = graph, precision
        self.groups = simplified_groups(graph.network)
        self._channels_last = usual_channels_last(graph, self.groups)
        self._written: dict[Group, Fused] = {}

    def workloads(self, groups: Sequence[Group]) -> list[Workload]:
        """Gives each group's workload. Raises WorkloadError with the name of one that cannot be written."""
        return [self._fused(group).workload for group in groups]

    def layers(self, groups: Sequence[Group], kernels: Sequence[Compiled]) -> list[Layer]:
        """Puts each kernel at its place. It may have been found for an equal workload with other names."""
        layers = []
        for group, (answer, binary) in zip(groups, kernels, strict=True):
            workload, inputs, outputs, _ = self._fused(group)
            own = replace(answer, task=Task(workload, answer.task.target))
            last = frozenset(self._channels_last.intersection(inputs + outputs))
            layers.append(Layer(own, binary, inputs, outputs, last))
        return layers

    def joins(self, groups: Sequence[Group], target: BaseTarget) -> list[tuple[Join, Task]]:
        """Gives the joins that would save traffic and that the language can take, each with its task.

        Joins that compute the same get the same task.
        """
        found, tasks = [], dict[str, Task]()
        for join in possible_joins(groups, self._graph.outputs.values()):
            if join.shared_bytes >= _LEAST_SHARED_BYTES:
                with suppress(WorkloadError):
                    workload = self._fused(join.group).workload
                    found.append((join, tasks.setdefault(workload.key, Task(workload, target))))
        return found

    def joined(self, groups: Sequence[Group], target: BaseTarget, results: Results) -> list[Group]:
        """Makes one round of the joins whose workloads have been chosen inside a model."""
        chosen = (join for join, task in self.joins(groups, target) if results.model_choice(task))
        return list(with_joins(groups, apart(chosen)).values())

    def remembered(self, target: BaseTarget, results: Results | None) -> list[Group]:
        """Gives the groups after all the joins that tuning has chosen."""
        groups = self.groups
        for _ in range(JOINING_ROUNDS):
            if not results or (joined := self.joined(groups, target, results)) == groups:
                break
            groups = joined
        return groups

    def _fused(self, group: Group) -> Fused:
        if group not in self._written:
            # Other layers stay the same workloads, so that what was tuned for them serves both precisions.
            has_product = any(node.kind is Kind.PRODUCT for node in group.nodes)
            may_use_tf32, name = self._precision == "tf32" and has_product, layer_name(group)
            try:
                fused = write_group(group, name, self._channels_last, may_use_tf32)
                check_precision(fused)
            except WorkloadError as error:
                raise WorkloadError(f"layer {name} cannot be compiled: {error}") from None
            self._written[group] = fused
        return self._written[group]
