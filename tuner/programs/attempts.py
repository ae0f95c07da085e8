"""Builds, runs, checks and times one configuration of someone else's program."""

import math
import shutil
import signal
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from db.studies import Config, Result
from tensor_ir.errors import shown
from tuner.programs import templates
from tuner.programs.keeper import Ended, Keeper
from tuner.programs.study_file import FOLDER, OUTPUT, StudyFile
from tuner.programs.time_limits import TimeLimit
from tuner.units import format_seconds

_REPEATS = 3  # unless the file says; one slow run is then outvoted
_HOPELESS = 2  # a first run that takes so many times the best is not repeated
_LEAST_LIMITS_S = {"build": 10.0, "run": 2.0, "check": 10.0}
_KEPT_CHARACTERS = 1000  # of the end of a failed command's output


class UndecidedError(Exception):
    """An attempt was cut short by the budget or by a guessed limit, which says nothing about it."""


class _FailureError(Exception):
    """A configuration has failed. The message is its stored detail."""

    def __init__(self, cause: str, output: str) -> None:
        printable = "".join(c for c in output[-_KEPT_CHARACTERS:] if c.isprintable() or c in "\n\t")
        super().__init__(f"{cause}\n{printable.strip()}".strip())


class Attempts:
    """Makes one attempt after another, each in a fresh folder."""

    def __init__(self, study: StudyFile, keeper: Keeper, budget_s: float | None) -> None:
        self._study, self._keeper = study, keeper
        stated = {"build": study.build_seconds, "run": study.run_seconds, "check": None}
        self._limits = {
            step: TimeLimit(stated[step], least_s, budget_s)
            for step, least_s in _LEAST_LIMITS_S.items()
        }
        self._count, self._deadline = 0, math.inf

    def measure(self, config: Config, best_s: float | None, deadline: float) -> Result:
        """Gives the median of a configuration's runs, or its failure. Every run is checked."""
        self._count, self._deadline = self._count + 1, deadline
        (folder := self._keeper.folder / str(self._count)).mkdir()
        values = config | {FOLDER: str(folder), OUTPUT: str(folder / "output.txt")}
        try:
            if self._study.build:
                self._command("build", self._study.build, values)
            latencies_s = [self._run(values)]
            is_hopeless = latencies_s[0] > _HOPELESS * (best_s or math.inf)
            repeats = self._study.repeats or (1 if is_hopeless else _REPEATS)
            try:
                while len(latencies_s) < repeats:
                    latencies_s.append(self._run(values))
            except UndecidedError:
                if best_s:  # with no other result, fewer runs are better than none
                    raise
            return Result(config, statistics.median(latencies_s))
        except _FailureError as failure:
            return Result(config, None, str(failure))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _run(self, values: Config) -> float:
        ended, check = self._command("run", self._study.run, values), self._study.check
        if isinstance(check, list):
            Path(values[OUTPUT]).write_text(ended.output, encoding="utf-8")
            self._command("check", check, values)
        elif check and not check.search(ended.output):
            raise _FailureError(f"check: the output lacks {shown(check.pattern)}", ended.output)
        return self._latency_s(ended)

    def _latency_s(self, ended: Ended) -> float:
        """Reads the metric's last match, since a program may print a warm-up's time first."""
        if not (metric := self._study.metric):
            return ended.wall_s
        if not (found := metric.findall(ended.output)):
            raise _FailureError(f"metric: the output lacks {shown(metric.pattern)}", ended.output)
        try:
            latency_s = float(found[-1]) * self._study.unit_s
        except ValueError:
            latency_s = math.nan
        if not 0 < latency_s < math.inf:
            raise _FailureError(f"metric: {shown(found[-1])} is no number above 0", ended.output)
        return latency_s

    def _command(self, step: str, command: Sequence[str], values: Mapping[str, object]) -> Ended:
        """Runs one step, and raises unless it succeeds."""
        limit, left_s = self._limits[step], self._deadline - time.monotonic()
        if (allowed_s := min(limit.seconds, left_s)) <= 0:
            raise UndecidedError
        words = [templates.filled(word, values) for word in command]
        env = {name: templates.filled(word, values) for name, word in self._study.env.items()}
        ended = self._keeper.run(words, self._study.folder, env, allowed_s)
        if ended.status == 0:
            limit.succeeded(ended.wall_s)
            return ended
        if ended.status is None:
            raise _FailureError(f"{step}: cannot start {shown(words[0])}", ended.output)
        if ended.wall_s < allowed_s:
            raise _FailureError(f"{step}: {_ending(ended.status)}", ended.output)
        if limit.is_guess or left_s < limit.seconds:
            limit.expired()
            raise UndecidedError
        raise _FailureError(f"{step}: over its limit of {format_seconds(allowed_s)}", ended.output)


def _ending(status: int) -> str:
    return f"exit status {status}" if status > 0 else f"killed ({signal.strsignal(-status)})"
