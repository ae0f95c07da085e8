"""How long a tuning run may take."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from tensor_ir.errors import InputError, shown
from tensor_ir.fields import whole_number

DEFAULT_SECONDS = 10.0
# To get a first result, a run may take so many times its seconds, and then so many seconds more.
_OVERSHOOT = 1.1
GRACE_S = 1.5
MAX_SECONDS = 7 * 24 * 3600
MAX_TRIALS = 10**7


@dataclass(frozen=True)
class Budget:
    """A budget limits a run in seconds, in trials or in both. The first limit reached ends the run."""

    seconds: float | None = None
    trials: int | None = None

    @staticmethod
    def parse(seconds: object = None, trials: object = None) -> Budget:
        """Checks a caller's limits and makes a budget of them. With neither, it is the default."""
        count = (
            None if trials is None else whole_number("trials", trials, 1, MAX_TRIALS, InputError)
        )
        if seconds is None:
            return Budget(None if count else DEFAULT_SECONDS, count)
        if (
            isinstance(seconds, bool)
            or not isinstance(seconds, numbers.Real)
            or seconds <= 0
            or not seconds <= MAX_SECONDS
        ):
            raise InputError(
                f"seconds must be above 0 and at most {MAX_SECONDS:,}, not {shown(seconds)}"
            )
        return Budget(float(seconds), count)

    @property
    def allowance_s(self) -> float:
        """The longest that a run may take, if it needs that to get a result at all."""
        return _OVERSHOOT * (self.seconds or math.inf) + GRACE_S

    def used(self, elapsed_s: float, trials: int) -> float:
        """Gives the share of the budget that is spent, by the limit that is nearer. It may pass 1."""
        return max(elapsed_s / (self.seconds or math.inf), trials / (self.trials or math.inf))


def check_seed(seed: object) -> int:
    """Checks a caller's random seed and gives it, or 0 for None."""
    return 0 if seed is None else whole_number("seed", seed, 0, 2**31 - 1, InputError)
