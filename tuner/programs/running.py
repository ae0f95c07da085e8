"""The loop of `tilewright study run`: ask for a configuration, try it, and tell the result."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from db.studies import Config, Result
from tuner.budget import Budget
from tuner.parameters.best import BestConfig
from tuner.programs.attempts import Attempts, UndecidedError
from tuner.programs.keeper import Keeper
from tuner.programs.study_file import StudyFile


class Searcher(Protocol):
    """A searcher proposes configurations and stores their results, here or on a server."""

    @property
    def best(self) -> BestConfig | None: ...
    @property
    def trials(self) -> int: ...
    def ask(self) -> list[Config]: ...
    def tell(self, config: Config, latency_s: float | None, detail: str) -> None: ...
    def release(self, configs: Sequence[Config]) -> None: ...


@dataclass
class Run:
    """The state of one run of a study."""

    started: float
    results: list[Result] = field(default_factory=list)
    ending: Literal["budget", "exhausted", "interrupted"] = "budget"

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.latency_s is None]


def run_study(
    study: StudyFile,
    searcher: Searcher,
    budget: Budget,
    started: float,
    show: Callable[[Run], object],
) -> Run:
    """Tries configurations until the budget or the space is spent, or until Ctrl-C.

    One that a guessed time limit cut short is tried again once another has succeeded. What is still
    undecided at the end is released, so a later run tries it.
    """
    run, deadline = Run(started), started + (budget.seconds or math.inf)
    undecided: list[Config] = []  # the one that is being tried comes last
    has_succeeded = False
    try:
        with Keeper() as keeper:
            attempts = Attempts(study, keeper, budget.seconds)
            while budget.used(run.elapsed_s, len(run.results)) < 1:
                undecided += [] if undecided and has_succeeded else searcher.ask()
                if not undecided:
                    run.ending = "exhausted"
                    break
                try:
                    best = searcher.best
                    result = attempts.measure(undecided[-1], best and best.latency_s, deadline)
                except UndecidedError:
                    continue
                searcher.tell(undecided.pop(), result.latency_s, result.detail)
                run.results.append(result)
                has_succeeded |= result.latency_s is not None
                show(run)
    except KeyboardInterrupt:
        run.ending = "interrupted"
    if undecided:
        searcher.release(undecided)
    return run
