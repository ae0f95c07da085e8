"""Holds what is being exported, and writes the comment that heads an export.

A user's names are escaped here, so that no format has to.
"""

import json
import re
import string
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from typing import Generic, TypeVar

from codegen.exports.c_sizes import size_parameters
from tensor_ir.errors import InputError, shown
from tensor_ir.expression import text
from tensor_ir.plan.nest import BasePlan
from tensor_ir.program import Stage
from tensor_ir.workload import Workload
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import Size
from tilewright_runtime.tensors import Tensor

_PLAIN_NAME = re.compile(r"[A-Za-z_]\w{0,59}", re.ASCII)  # every export's language can spell it
_DEFAULT_PREFIX_LENGTH = 48  # at most
_HEADING_COLUMNS = 105
_AnyPlanT = TypeVar("_AnyPlanT", bound=BasePlan)
_PlanT = TypeVar("_PlanT", bound=BasePlan, covariant=True)


def default_prefix(workload: Workload) -> str:
    """Makes a C identifier from the workload's name, such as `tw_conv2d`."""
    return prefix_for(workload.name)


def prefix_for(name: str) -> str:
    """Makes a C identifier that starts with `tw` from any name."""
    words = re.findall("[a-z0-9]+", name.lower())
    return "_".join(["tw", *words])[:_DEFAULT_PREFIX_LENGTH].rstrip("_")


def parameter_name(role: str, number: int, name: str) -> str:
    """Names an argument, whose role is "in" or "out", by its tensor or else by its position."""
    return f"{role}_{name if _PLAIN_NAME.fullmatch(name) else number}"


def filled(template: str, /, **values: object) -> str:
    """Gives one of this package's `.txt` files, with values in place of its `$names`."""
    source = resources.files(__package__).joinpath(template).read_text()
    return "\n" + string.Template(source).substitute(values)


@dataclass(frozen=True)
class Subject(Generic[_PlanT]):
    """A subject is a planned workload that is to be exported, with its latency and its prefix."""

    workload: Workload
    plan: _PlanT
    latency_s: float | None = None
    chosen_prefix: str | None = None

    def __post_init__(self) -> None:
        prefix = self.chosen_prefix
        if prefix is not None and not (
            isinstance(prefix, str) and re.fullmatch(r"[A-Za-z]\w{0,63}", prefix, re.ASCII)
        ):
            raise InputError(f"a prefix must be a short C identifier, not {shown(prefix)}")

    @property
    def prefix(self) -> str:
        """The start of the names of the export's symbols and files."""
        return self.chosen_prefix or default_prefix(self.workload)

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The inputs and then the outputs, in the caller's order, by a name that is safe in any language.

        Such a name is like `in_X` or `out_Y`. Each tensor's own `name` is its canonical id.
        """
        program, labels = self.workload.program, self.workload.labels
        canonical = {
            labels.tensor(tensor.name): tensor for tensor in program.inputs + program.outputs
        }
        found: dict[str, Tensor] = {}
        for role, tensors in (("in", self.workload.inputs), ("out", self.workload.outputs)):
            for number, tensor in enumerate(tensors):
                found[parameter_name(role, number, tensor.name)] = canonical[tensor.name]
        return found

    @cached_property
    def sizes(self) -> dict[str, str]:
        """The parameter for each dim by its canonical id, in the order in which the caller declared them."""
        ids = self.workload.dim_ids
        return size_parameters({ids[dim.name]: dim.name for dim in self.workload.sizing.dims})

    @cached_property
    def passed(self) -> list[str]:
        """The parameters of a C call. An update is not among them, since its input stands for it."""
        updates = dict(self.workload.program.updates)
        return [name for name, tensor in self.parameters.items() if tensor.name not in updates]

    def names(self, role: str) -> list[str]:
        """Gives the names of the parameters whose role is "in", or of those whose role is "out"."""
        return [name for name in self.parameters if name.startswith(role)]

    @cached_property
    def packed_from(self) -> list[str]:
        """The names of all the constants, whichever are packed, so no interface depends on the schedule."""
        return [name for name, tensor in self.parameters.items() if tensor.constant]

    @cached_property
    def parameter_of(self) -> dict[str, str]:
        """The parameter's name for the canonical id of each input and output."""
        return {tensor.name: name for name, tensor in self.parameters.items()}

    @cached_property
    def ordered_plan(self) -> _PlanT:
        """The plan with its inputs in the caller's order, so that a kernel's table has that order too.

        The tuner's own plan has them in the order in which the program first reads them.
        """
        return self._ordered(self.plan)

    def _ordered(self, plan: _AnyPlanT) -> _AnyPlanT:
        planned = {tensor.name: tensor for tensor in plan.graph.inputs}
        inputs = tuple(planned[self.parameters[name].name] for name in self.names("in"))
        dims = tuple(next(d for d in plan.graph.dims if d.name == name) for name in self.sizes)
        pieces = tuple(piece._replace(plan=self._ordered(piece.plan)) for piece in plan.pieces)
        return replace(plan, graph=replace(plan.graph, inputs=inputs, dims=dims), pieces=pieces)

    def described(self, name: str) -> str:
        """Describes a parameter, as in `in_W: float32[40, 32], constant`."""
        tensor = self.parameters[name]
        sizes = (n.text(self.sizes.__getitem__) if isinstance(n, Size) else n for n in tensor.shape)
        description = f"{name}: {tensor.dtype}[{', '.join(map(str, sizes))}]"
        if source := dict(self.workload.program.updates).get(tensor.name):
            return f"{description}, written into {self.parameter_of[source]}"
        return f"{description}, constant" if tensor.constant else description

    def heading(self, comment: str, usage: str, lost: Iterable[str] = ()) -> str:
        """Writes the comment that heads an export, with the marker `comment` before each line.

        `usage` says how to call the export, and `lost` lists what the format could not express.
        """
        lines = [*usage.strip("\n").split("\n"), ""]
        lines += ["The tensors, in the order in which the workload declares them:"]
        lines += [f"  {self.described(name)}{self._origin(name)}" for name in self.parameters]
        lines += ["", "It computes:"]
        lines += [f"  {self._statement(stage)}" for stage in self.workload.program.stages]
        missing = [f"  - {item}" for item in dict.fromkeys(lost)]
        if missing:
            lines += ["", "Not expressed:", *missing]
        else:
            lines += ["", "The whole schedule is expressed."]
        return self.commented(comment, lines)

    def commented(self, comment: str, lines: Iterable[str]) -> str:
        """Writes these lines as a comment, after a paragraph on what was scheduled for which target."""
        timing = "This schedule has not been measured."
        if self.latency_s:
            timing = (
                f"Its stored latency, {self.latency_s * 1e3:.4g} ms, was measured with Tilewright's own "
                f"code generator, and not with this export."
            )
        opening = (
            f"{json.dumps(self.workload.name)}, scheduled by Tilewright "
            f"for {json.dumps(str(self.plan.target))}."
        )
        wrapped = textwrap.wrap(f"{opening} {timing}", _HEADING_COLUMNS, break_long_words=False)
        lines = [*wrapped, "", *lines]
        # A wrapped name must not end a line with a backslash, which would continue a comment in C.
        return "".join(
            f"{comment} {line}".rstrip(" \\/") + "\n" if line else f"{comment}\n" for line in lines
        )

    def _origin(self, name: str) -> str:
        """Names the workload's tensor, for a parameter that could not take its name."""
        declared = self.workload.labels.tensor(self.parameters[name].name)
        return "" if _PLAIN_NAME.fullmatch(declared) else f" (declared as {json.dumps(declared)})"

    def _statement(self, stage: Stage) -> str:
        """Writes a stage as a line of the program language, in the names of the parameters."""
        label = partial(self._label, stage.name)
        axes = ",".join(label(axis.name) for axis in stage.axes)
        return f"{label(stage.name)}{f'[{axes}]' if axes else ''} = {text(stage.body, label)}"

    def _label(self, stage: str, canonical: str) -> str:
        """Gives the heading's name for a tensor or an axis that appears in `stage`."""
        if canonical in self.sizes:
            return self.sizes[canonical]
        if canonical in self.parameter_of:
            return self.parameter_of[canonical]
        declared = self.workload.labels.within(stage, canonical)
        is_usable = _PLAIN_NAME.fullmatch(declared) and declared not in self.parameters
        return declared if is_usable else f"_{canonical}"
