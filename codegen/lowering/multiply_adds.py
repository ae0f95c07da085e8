"""Decides which multiplies are fused into the add that takes them, and so are not rounded.

A stage must have the same bits wherever it is computed. Otherwise `x*s - max(x*s)` is not 0 at the
maximum, and the softmax of a masked row is NaN. No compiler is therefore allowed to fuse on its own,
and lowering does so only where no other use of the product can exist, whatever the schedule:

- the terms of a sum, as in `sum[k](A[i,k] * B[k,j])`;
- a recurrence's product with its own earlier element, as in `a * pad(S[t-1], 0) + X[t]`;
- the weights of a rewrite's own arithmetic, such as Winograd's transforms.

All other arithmetic rounds after every operation, as NumPy and PyTorch do.
"""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tensor_ir.constants import Coefficient
from tensor_ir.expression import Read
from tensor_ir.graph import Graph
from tensor_ir.plan.formula import Apply, Formula, Step
from tensor_ir.plan.nest import Nest


class FusedSum(NamedTuple):
    """A fused sum is an add or a subtract done as one `fma`. Its operands are positions of steps."""

    product: int
    factors: tuple[int, ...]
    addend: int
    negates_product: bool
    negates_addend: bool


class Fusions(NamedTuple):
    """The fused multiply-adds of one formula."""

    sums: Mapping[int, FusedSum]  # by position
    absorbed: frozenset[int]  # the products that only those use, which need no instruction


@functools.lru_cache(maxsize=512)
def find_fusions(formula: Formula, recurrence: str) -> Fusions:
    """Finds the adds and subtracts that take a product unrounded.

    `recurrence` names the formula's own stage, if that is a recurrence in floats.
    """
    steps = formula.steps
    uses = Counter(n for step in steps if isinstance(step, Apply) for n in step.arguments)

    def may_fuse(factor: Step, product: int) -> bool:
        is_earlier_element = isinstance(factor, Read) and factor.tensor == recurrence
        return isinstance(factor, Coefficient) or (is_earlier_element and uses[product] == 1)

    fused: dict[int, FusedSum] = {}
    for number, step in enumerate(steps):
        if not (isinstance(step, Apply) and step.function in ("add", "sub")):
            continue
        for side, product in enumerate(step.arguments):
            match steps[product]:
                case Apply("mul", factors) if any(may_fuse(steps[n], product) for n in factors):
                    subtracts, addend = step.function == "sub", step.arguments[1 - side]
                    fused[number] = FusedSum(
                        product,
                        factors,
                        addend,
                        negates_product=subtracts and side == 1,
                        negates_addend=subtracts and side == 0,
                    )
    taken = [each.product for each in fused.values()]
    uses.subtract(taken)
    return Fusions(fused, frozenset(product for product in taken if not uses[product]))


def fused_factors(graph: Graph, nest: Nest) -> tuple[int, ...]:
    """Gives the two steps whose product a sum adds to its accumulators unrounded, or none.

    A product that is an inlined stage of its own counts only if nothing else reads that stage.
    """
    if nest.reducer != "sum" or graph.dtypes[nest.name] != graph.dtype:
        return ()
    term = graph.stage[nest.name].term
    while nest.formula.factors and isinstance(term, Read):
        if sum(read.tensor == term.tensor for s in graph.stages for read in s.reads) > 1:
            return ()
        term = graph.stage[term.tensor].body
    return nest.formula.factors
