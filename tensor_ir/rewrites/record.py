"""The `Rewrite` record, and its spelling as text, which is what schedules hold.

A spelling is the name, then `_VALUE` for each parameter in order, then `@STAGE` if there is one:

    pad_stages          Rewrite("pad_stages")
    split_in_16         Rewrite("split_in", parameters={"parts": 16})
    winograd_6@s1       Rewrite("winograd", "s1", {"size": 6})

The canonical spelling leaves out the last parameters where they have their defaults, so
`online_softmax_512` is `online_softmax`. That gives equal schedules equal keys.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensor_ir import fields
from tensor_ir.errors import ScheduleError, alternatives, shown
from tensor_ir.graph import Graph
from tensor_ir.rewrites.table import DEFINITIONS, Parameter

MAX_SPELLING_CHARACTERS = 500

_WORD = "[a-z][a-z0-9]*"
_STAGE = "[A-Za-z0-9_.]+"
_SPELLING = re.compile(
    f"(?P<name>{_WORD}(?:_{_WORD})*)(?P<values>(?:_[0-9]+)*)(?:@(?P<stage>{_STAGE}))?"
)


@dataclass(frozen=True)
class Rewrite:
    """One use of a rewrite: its name, the stage that it is restricted to, and its parameters.

    Without a stage it applies wherever it can. Making a record checks it against the table and
    fills in defaults, so every record is valid, and `str` gives its canonical spelling.
    """

    name: str
    stage: str | None = None
    parameters: Mapping[str, int] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        fields.choice("rewrite", self.name, DEFINITIONS, ScheduleError)
        is_id = isinstance(self.stage, str) and re.fullmatch(_STAGE, self.stage)
        if self.stage is not None and not is_id:
            raise ScheduleError(
                f"{self.name}: a stage is given by its id, such as s0, not by {shown(self.stage)}"
            )
        object.__setattr__(self, "parameters", _checked_parameters(self.name, self.parameters))

    @staticmethod
    def parse(spelling: object) -> Rewrite:
        """Gives the record for a spelling, or raises ScheduleError. A record passes through."""
        if isinstance(spelling, Rewrite):
            return spelling
        found = None
        if isinstance(spelling, str) and len(spelling) <= MAX_SPELLING_CHARACTERS:
            found = _SPELLING.fullmatch(spelling)
        if found is None:
            raise ScheduleError(
                f"unknown rewrite {shown(spelling)}; write one like pad_stages, winograd_6 or "
                f"winograd_6@s0, in at most {MAX_SPELLING_CHARACTERS} characters"
            )
        name = found["name"]
        if name not in DEFINITIONS:
            raise ScheduleError(
                f"unknown rewrite {shown(spelling)}; {alternatives(name, DEFINITIONS)}"
            )
        known = [parameter.name for parameter in DEFINITIONS[name].parameters]
        values = [int(digits) for digits in found["values"].split("_")[1:]]
        if len(values) > len(known):
            raise ScheduleError(
                f"the rewrite {shown(spelling)} has too many parameters; "
                f"{name} takes {', '.join(known) or 'none'}"
            )
        return Rewrite(name, found["stage"], dict(zip(known, values, strict=False)))

    def __str__(self) -> str:
        written = list(DEFINITIONS[self.name].parameters)
        while written and self.parameters[written[-1].name] == written[-1].default:
            written.pop()
        text = "_".join([self.name, *(str(self.parameters[one.name]) for one in written)])
        return f"{text}@{self.stage}" if self.stage else text

    def apply(self, graph: Graph) -> Graph:
        """Gives the rewritten graph, which has the same stages if none suits this rewrite."""
        if self.stage is not None and self.stage not in graph.stage:
            raise ScheduleError(
                f"{self}: there is no stage {self.stage} at this point in the list of rewrites; "
                f"{alternatives(self.stage, graph.stage)}"
            )
        if (graph.dims or graph.updates) and not DEFINITIONS[self.name].takes_sizes:
            return graph
        chosen = frozenset(graph.stage if self.stage is None else [self.stage])
        return DEFINITIONS[self.name].function(graph, chosen, **self.parameters)


def canonical_spelling(spelling: str) -> str:
    """Gives the canonical spelling of a rewrite, or the text itself if it spells none.

    A database may hold schedules from a later release, with rewrites that this one lacks. They must
    still be read and keep their keys, so they are refused only when they are planned.
    """
    try:
        return str(Rewrite.parse(spelling))
    except ScheduleError:
        return spelling


def _checked_parameters(name: str, given: Mapping[str, int]) -> dict[str, int]:
    """Gives a legal value for every parameter of the rewrite, or raises ScheduleError."""
    parameters = DEFINITIONS[name].parameters
    known = [parameter.name for parameter in parameters]
    fields.record(f"the rewrite {name}", given, [], known, ScheduleError)
    return {one.name: _checked_value(name, one, given.get(one.name)) for one in parameters}


def _checked_value(name: str, parameter: Parameter, value: object) -> int:
    values = parameter.values
    if isinstance(values, range):
        legal = f"from {values[0]} to {values[-1]:,}"
    else:
        legal = " or ".join(map(str, values))
    if value is None:
        value = parameter.default
    if value is None:
        raise ScheduleError(
            f"the rewrite {name} needs its {parameter.name} ({legal}), as in {name}_{values[0]}"
        )
    if type(value) is not int or value not in values:
        raise ScheduleError(
            f"the {parameter.name} of the rewrite {name} must be {legal}, not {shown(value)}"
        )
    return value
