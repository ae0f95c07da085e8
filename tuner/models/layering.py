"""Cuts a model's graph into layers, and writes each as a workload."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from db.results import Results
from model_graph.blocking import possible_blockings
from model_graph.changes import Change, apart, with_changes
from model_graph.grouping import Group
from model_graph.image_layout import CHANNELS_LAST, ImageLayout
from model_graph.joins import possible_joins
from model_graph.layouts import usual_channels_last
from model_graph.model import LOW_PRECISIONS, ModelGraph
from model_graph.nodes import Kind, Value
from model_graph.origins import layer_name
from model_graph.passes import simplified_groups
from model_graph.precision import Lowering
from model_graph.writing import Fused, check_precision, write_group
from tensor_ir.errors import WorkloadError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tilewright_runtime.sizes import Dim
from tuner.backends import backend_for
from tuner.models.building import Compiled
from tuner.models.layers import Layer

_LEAST_MOVED_BYTES = 2**19  # less than this stays in a core's cache from one layer to the next

Tasks: TypeAlias = tuple[Task, ...]  # those of a change's new groups


class Round(NamedTuple):
    """A round of tuning tries one sort of change, and makes those that win and are apart."""

    possible: Callable[[Sequence[Group], BaseTarget], list[Change]]
    done: str  # a line of progress, with fields for the `old` layers and the `new` ones in their place
    ending_share: float  # of the tuning budget, by when it is over
    least_saving: float  # the share of its layers' time that a change must save
    # A change is tried if writing and reading its moved bytes would take this share of that time.
    least_traffic_share: float = 0


class Layering:
    """A layering has the `groups` that the rules make of a graph, and the layout of each image.

    Tuning may change the groups in `rounds`. A change is remembered by its workloads: it is made
    whenever all of them have a schedule that was chosen inside a model.
    """

    def __init__(self, graph: ModelGraph, precision: str) -> None:
        self._graph, self._precision = graph, precision
        lowering = [Lowering(precision)] if precision in LOW_PRECISIONS else []
        self.groups = simplified_groups(graph.network, *lowering)
        self._usual_layouts = dict.fromkeys(usual_channels_last(graph, self.groups), CHANNELS_LAST)
        self._written: dict[Group, Fused] = {}
        self._parts: dict[tuple[Workload, Dim], Workload] = {}

    @property
    def rounds(self) -> list[Round]:
        """The rounds in their order. The second makes one layer of three or four. Ranges get none."""
        joining = Round(
            self._joins,
            "Joined {old} layers into {new}",
            ending_share=0.3,
            least_saving=0.07,  # since a joined layer is slower to tune
            least_traffic_share=0.1,
        )
        blocking = Round(
            self._blockings,
            "Put the channels of {new} layers into blocks",
            ending_share=0.4,
            least_saving=0.03,
        )
        return [] if self._graph.sizing else [joining, joining, blocking]

    def workloads(self, groups: Sequence[Group]) -> list[Workload]:
        """Gives each group's workload. Raises WorkloadError with the name of one that cannot be written."""
        return [self._fused(group).workload for group in groups]

    def narrowed_workloads(self, part: Dim) -> list[Workload]:
        """Gives the workloads of the usual groups for a narrower range of one of the model's dims."""
        return [self._narrowed(self._fused(group), part) for group in self.groups]

    def _narrowed(self, fused: Fused, part: Dim | None) -> Workload:
        workload = fused.workload
        for own, name in fused.dims.items():
            if part and name == part.name:
                dim = part._replace(name=workload.dim_ids[own])
                if (key := (workload, dim)) not in self._parts:
                    self._parts[key] = workload.narrowed([dim])
                return self._parts[key]
        return workload

    def layers(
        self, groups: Sequence[Group], kernels: Sequence[Compiled], part: Dim | None = None
    ) -> list[Layer]:
        """Puts each kernel at its place. It may have been found for an equal workload with other names."""
        layers = []
        for group, (answer, binary) in zip(groups, kernels, strict=True):
            fused, layouts = self._fused(group), self._layouts(group)
            workload, inputs, outputs = self._narrowed(fused, part), fused.inputs, fused.outputs
            own = replace(answer, task=Task(workload, answer.task.target))
            own_layouts = {x: layouts[x] for x in inputs + outputs if x in layouts}
            layers.append(
                Layer(
                    own,
                    binary,
                    inputs,
                    outputs,
                    own_layouts,
                    [fused.dims[n] for n in workload.dim_ids],
                )
            )
        return layers

    def changes(
        self, round_: Round, groups: Sequence[Group], target: BaseTarget
    ) -> list[tuple[Change, Tasks]]:
        """Gives the changes that could save traffic and that the language can take, with their tasks.

        Groups that compute the same get the same task.
        """
        found, tasks = [], dict[str, Task]()
        for change in _large(round_.possible(groups, target)):
            with suppress(WorkloadError):
                workloads = self.workloads(list(change.groups.values()))
                own = tuple(tasks.setdefault(w.key, Task(w, target)) for w in workloads)
                found.append((change, own))
        return found

    def chosen(
        self, round_: Round, groups: Sequence[Group], target: BaseTarget, results: Results
    ) -> list[Change]:
        """Gives the changes of one round that tuning has chosen."""

        def is_chosen(group: Group) -> bool:
            with suppress(WorkloadError):
                return bool(results.model_choice(Task(self._fused(group).workload, target)))
            return False

        possible = _large(round_.possible(groups, target))
        return apart(change for change in possible if all(map(is_chosen, change.groups.values())))

    def remembered(self, target: BaseTarget, results: Results | None) -> list[Group]:
        """Gives the groups after all the changes that tuning has chosen."""
        groups = self.groups
        if not results:
            return groups
        for round_ in self.rounds:
            changes = self.chosen(round_, groups, target, results)
            groups = list(with_changes(groups, changes).values())
        return groups

    def _joins(self, groups: Sequence[Group], _: BaseTarget) -> list[Change]:
        return possible_joins(groups, self._graph.outputs.values())

    def _blockings(self, groups: Sequence[Group], target: BaseTarget) -> list[Change]:
        blocks = backend_for(target).channel_blocks(target)
        return possible_blockings(groups, list(map(self._images, groups)), blocks)

    def _images(self, group: Group) -> list[Value]:
        """Gives the images with their channels last that a group reads or computes."""
        values = *self._fused(group).inputs, *(node.output for node in group.nodes)
        return [value for value in values if value in self._usual_layouts]

    def _layouts(self, group: Group) -> Mapping[Value, ImageLayout]:
        return ChainMap(group.layouts, self._usual_layouts)

    def _fused(self, group: Group) -> Fused:
        if group not in self._written:
            # Other layers stay the same workloads, so that what was tuned for them serves both precisions.
            has_product = any(node.kind is Kind.PRODUCT for node in group.nodes)
            may_use_tf32, name = self._precision == "tf32" and has_product, layer_name(group)
            try:
                fused = write_group(group, name, self._layouts(group), may_use_tf32)
                check_precision(fused)
            except WorkloadError as error:
                raise WorkloadError(f"layer {name} cannot be compiled: {error}") from None
            known = self._graph.expected
            if expected := {own: known[name] for own, name in fused.dims.items() if name in known}:
                fused = fused._replace(workload=replace(fused.workload, expected=expected))
            self._written[group] = fused
        return self._written[group]


def _large(changes: Sequence[Change]) -> Iterator[Change]:
    return (change for change in changes if change.moved_bytes >= _LEAST_MOVED_BYTES)
