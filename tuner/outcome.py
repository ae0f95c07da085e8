"""What a tuning run reports, as it goes and at its end."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from measure.breakdown import added
from tensor_ir.trial import Comparison, Roofline, Status
from tuner.answer import Answer

# Why a run ended: its budget was spent, its search stopped gaining, its space had nothing left to
# try, its caller told it to stop, or it got Ctrl-C or a signal.
Ending = Literal["budget", "plateau", "exhausted", "stopped", "interrupted"]


@dataclass(frozen=True)
class Progress:
    """The state of a run, which it reports after each trial and as its finals begin."""

    phase: str  # "ranking", "evolution", "descent" or "finals"
    elapsed_s: float
    remaining_s: float | None  # None under a budget in trials alone
    fraction: float  # of the budget
    trials: int
    failures: int
    best_s: float | None  # the search's quick figure, which is biased low
    peak_share: float | None  # of the machine's measured arithmetic peak, at `best_s`


@dataclass(frozen=True)
class Outcome:
    """The result of a run, and an account of how it got there."""

    answer: Answer
    statuses: Counter[Status]  # of this run's trials
    earlier_trials: int
    elapsed_s: float
    ending: Ending
    roofline: Roofline | None
    comparison: Comparison | None  # with NumPy, if that was asked for
    breakdown_s: dict[str, float]  # where `elapsed_s` went
    filtered: Counter[str]  # the candidates that the space left out in this run, by filter

    def to_json(self) -> dict[str, Any]:
        return self.answer.to_json() | Account().plus(self).to_json()


@dataclass(frozen=True)
class Account:
    """An account adds up the runs of one workload: where their time went, and what was filtered."""

    breakdown_s: dict[str, float] = field(default_factory=dict)
    filtered: Counter[str] = field(default_factory=Counter)

    def plus(self, outcome: Outcome) -> "Account":
        breakdown_s = added([self.breakdown_s, outcome.breakdown_s])
        return Account(breakdown_s, self.filtered + outcome.filtered)

    def to_json(self) -> dict[str, Any]:
        """Gives the fields that a tuning result has beyond a lookup's, each with its largest first."""
        return {"breakdown_s": self.breakdown_s, "filtered": dict(self.filtered.most_common())}
