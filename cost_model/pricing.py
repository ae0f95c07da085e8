"""Which entry of a machine's table of costs applies to a step of a formula."""

from tensor_ir.constants import Divisor
from tensor_ir.plan.formula import Apply, Formula


def priced_as(formula: Formula, step: Apply) -> str:
    """The step's function, except that division by a marked constant runs as multiplications."""
    return "mul" if isinstance(formula.steps[step.arguments[-1]], Divisor) else step.function
