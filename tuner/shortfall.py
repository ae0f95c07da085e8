"""Explains a run that ended with no result: what failed, or what budget it would have needed."""

import math
from collections import Counter
from collections.abc import Sequence

from measure.cases import check_estimate_s, reference_estimate_s
from tensor_ir.program import Program
from tensor_ir.trial import Trial

_MARGIN = 2.0  # the estimates are rough, and a figure that fails again is worse than a generous one
# The advice is rounded up to a step, which is coarser for a long run.
_STEP_S = 5
_LONG_STEP_S = 50
_LONG_RUN_S = 100


def failures_of(trials: Sequence[Trial]) -> str:
    """Says how many trials failed in each way, with one example of each."""
    examples = {trial.status: trial.detail for trial in trials}
    counts = Counter(trial.status for trial in trials).most_common()
    causes = "; ".join(f"{count} {status} ({examples[status]})" for status, count in counts)
    return f"all {len(trials)} candidates failed: {causes}"


def budget_needed(program: Program, spent_s: float, predicted_s: float, scratch_bytes: int) -> str:
    """Says what budget to allow, for a run whose time ran out before any trial.

    `predicted_s` and `scratch_bytes` describe a candidate that it would probably have tried.
    """
    reference_s = reference_estimate_s(program)
    check_s = check_estimate_s(program, predicted_s, scratch_bytes)
    needed_s = _MARGIN * (spent_s + reference_s + check_s)
    step_s = _STEP_S if needed_s < _LONG_RUN_S else _LONG_STEP_S
    return (
        f"no candidate could be checked and timed in {spent_s:.0f} s: by estimate, the reference "
        f"takes {reference_s:.1f} s and each trial {check_s:.1f} s; allow about "
        f"{step_s * math.ceil(needed_s / step_s)} seconds, or give a budget in trials alone"
    )
