"""A schedule in the form that is easy to draw and to change."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeAlias, TypeVar

from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group, fuse

DraftT = TypeVar("DraftT")
Epilogues: TypeAlias = frozenset[tuple[str, str]]  # pairs of a reduction and its epilogue


@dataclass(frozen=True)
class Sketch(Generic[DraftT]):
    """The fusion choices of a graph, and a draft for each nest that those choices leave.

    A draft is a backend's own editable form of one nest's loops. A sketch may lack some drafts, which
    is how a mutator asks for them to be drawn anew. It need not be legal.
    """

    inlined: frozenset[str]
    epilogues: Epilogues
    drafts: Mapping[str, DraftT]  # by stage

    def with_draft(self, stage: str, draft: DraftT) -> Self:
        return replace(self, drafts={**self.drafts, stage: draft})

    def without_drafts(self, *stages: str) -> Self:
        kept = {name: draft for name, draft in self.drafts.items() if name not in stages}
        return replace(self, drafts=kept)

    def nests(self, graph: Graph) -> list[str]:
        """Lists the stages that have loops of their own, and so need a draft."""
        fused = self.inlined | {epilogue for _, epilogue in self.epilogues}
        return [name for name in graph.stage if name not in fused]

    def groups(self, graph: Graph) -> tuple[Group, ...]:
        """Gives each nest's stages in execution order. It raises ScheduleError if fusing them is illegal."""
        return fuse(graph, self.inlined, self.epilogues)
