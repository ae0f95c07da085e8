"""Estimates how large inlining makes a body, so that the space can store a stage before that.

Inlining can multiply even where it adds no arithmetic. Each of these stages doubles the index of
the one before it, or the number of its reads:

    B[i] = A[(i % 3) * 20 + i // 3]          B[i] = A[2*i] + A[2*i+1]

The planner refuses what passes its own limits. These are far lower, so a long chain is cut into
short inlined runs that are quick to plan and to compile.
"""

from typing import NamedTuple

from tensor_ir.flat_stage import FlatStage
from tensor_ir.plan.formula import MAX_DEPTH

_MOST_COPIED_NODES = 4096  # of one stage, beyond its first copy
_MOST_WRAPPED_TERMS = 32  # `//`, `%` and clamps in one index


class _Demand(NamedTuple):
    """How the stored stages reach a tensor, through the inlined ones in between."""

    copies: int = 0  # how many reads of it their bodies hold
    depth: int = 0  # of the deepest of those reads, as the planner counts it
    wrapped_terms: int = 0  # in the longest of their indices


class InliningGrowth:
    """A running account of what inlining has added.

    Give it the stages last first, since a reader decides how its producers are reached.
    """

    def __init__(self) -> None:
        self._demands: dict[str, _Demand] = {}

    def allows(self, stage: FlatStage) -> bool:
        """Says whether the stage can be inlined into all the readers that have been added."""
        demand = self._demands[stage.name]
        passed_on = _through(stage, demand)
        # An index that is already this long is no reason to store a stage that leaves it as it is.
        most_wrapped = max(_MOST_WRAPPED_TERMS, demand.wrapped_terms, stage.index_growth[1])
        return (
            (demand.copies - 1) * len(stage.nodes) <= _MOST_COPIED_NODES
            and passed_on.depth <= MAX_DEPTH
            and passed_on.wrapped_terms <= most_wrapped
        )

    def add(self, stage: FlatStage, is_inlined: bool) -> None:
        """Records what was decided for a stage, and so how the stage's own producers are reached."""
        if is_inlined:
            own = _through(stage, self._demands[stage.name])
        else:
            own = _Demand(1, stage.depth, stage.index_growth[1])
        for read in stage.reads:
            known = self._demands.get(read.tensor, _Demand())
            self._demands[read.tensor] = _Demand(
                known.copies + own.copies,
                max(known.depth, own.depth),
                max(known.wrapped_terms, own.wrapped_terms),
            )


def _through(stage: FlatStage, demand: _Demand) -> _Demand:
    """Gives the demand that one read of an inlined stage passes on to its tensor."""
    axis_uses, wrapped_terms = stage.index_growth
    return _Demand(
        demand.copies,
        demand.depth + 2 + stage.depth,
        wrapped_terms + axis_uses * demand.wrapped_terms,
    )
