"""Chooses the entry of a machine's table of costs that applies to a step of a formula."""

from tensor_ir.constants import Divisor
from tensor_ir.plan.formula import Apply, Formula


def priced_as(formula: Formula, step: Apply) -> str:
    """Gives the step's function, or "mul" for a division by a constant that runs as multiplications."""
    return "mul" if isinstance(formula.steps[step.arguments[-1]], Divisor) else step.function
