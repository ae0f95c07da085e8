"""Compiles candidates and times them inside a whole model, in children, since they may crash.

A contest links a challenger, which is the model with other kernels, and runs it in turn with the
model as it was at the start. So each kernel finds in the caches what it will find there in use, and
one run times a different candidate in every layer.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from queue import SimpleQueue
from typing import NamedTuple, TypeAlias

import numpy as np

from measure.building import Built
from measure.child import Child, ChildDiedError, ChildTimeoutError, RequestFailedError
from measure.measurer import Measurer
from measure.roofline import measure_roofline
from model_graph.nodes import Value
from tensor_ir.targets.cpu import Target
from tensor_ir.trial import Roofline
from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.cpu.native import runtime
from tilewright_runtime.machine import usable_cores
from tilewright_runtime.model import Model
from tilewright_runtime.model.feeds import plain_feed
from tuner.answer import Answer
from tuner.models.blueprint import Blueprint, Elements

_MOST_BUILDERS = 4  # one search cannot keep more of them busy
_BUILD_TIMEOUT_S = 20.0
_TIMEOUT_S = 60.0  # a request may take so long, and `_TIMEOUT_RUNS` runs of the model more
_TIMEOUT_RUNS = 50
_LEAST_ROUNDS = 2
_TURN_S = 0.015  # of timed runs, for one model in one round
_MOST_RUNS = 100  # in such a turn
_LEAST_S = 1e-9  # a coarse clock may give a layer no time at all
_INTERRUPTED = 1.3  # a layer that takes so many times its best has had to share its core
_FAILURES = (ChildDiedError, ChildTimeoutError, RequestFailedError)

_Places: TypeAlias = Sequence[tuple[int, ...]]


class Times(NamedTuple):
    """The seconds of each layer in a contest, in the first model and in its challenger."""

    first_s: list[float]
    challenger_s: list[float]


def compared(rounds: Sequence[Sequence[Sequence[float]]]) -> Times:
    """Sums up rounds, each of which has the layers' seconds in the first model and in the challenger.

    The two are compared round by round, since the machine's speed drifts. A layer's rounds in which
    either was interrupted do not count, and if that leaves none, their best times do.
    """
    first_s, challenger_s = [], []
    for pairs in np.maximum(rounds, _LEAST_S).transpose(2, 0, 1):
        best = pairs.min(axis=0, keepdims=True)
        is_clean = (pairs < _INTERRUPTED * best).all(axis=1)
        old_s, new_s = (pairs[is_clean] if is_clean.any() else best).T
        first_s.append(float(np.median(old_s)))
        challenger_s.append(first_s[-1] * float(np.median(new_s / old_s)))
    return Times(first_s, challenger_s)


class ContestService:
    """What the timing child runs. It knows constants by number, since pickling copies a `Value`."""

    def __init__(self) -> None:
        runtime().keep_whole_teams()
        self._constants: dict[int, Array] = {}

    def keep(self, number: int, elements: Array) -> None:
        self._constants[number] = elements

    def roofline(self, target: Target) -> Roofline:
        return measure_roofline(target)

    def begin(self, first: Blueprint, numbers: Mapping[Value, int]) -> list[float]:
        """Loads the model that the others are timed against, and gives its layers' seconds."""
        self._first = self._model(first, numbers)
        self._feed = plain_feed(self._first)
        profile = self._first.profile(self._feed, runs=3)
        self._runs = min(1 + int(_TURN_S / max(profile.latency_s, _LEAST_S)), _MOST_RUNS)
        return [max(layer.latency_s, _LEAST_S) for layer in profile.layers]

    def contest(
        self, challenger: Blueprint, numbers: Mapping[Value, int], seconds: float, places: _Places
    ) -> Times:
        """Runs the two models in turn, for about so many seconds."""
        models = self._first, self._model(challenger, numbers)
        rounds, end = list[list[list[float]]](), time.monotonic() + seconds
        while len(rounds) < _LEAST_ROUNDS or time.monotonic() < end:
            profiles = (model.profile(self._feed, self._runs) for model in models)
            old_s, new_s = ([layer.latency_s for layer in own.layers] for own in profiles)
            rounds.append([[sum(old_s[n] for n in own) for own in places] or old_s, new_s])
        return compared(rounds)

    def _model(self, blueprint: Blueprint, numbers: Mapping[Value, int]) -> Model:
        return blueprint.model(lambda value: self._constants[numbers[value]])


class Contests(AbstractContextManager["Contests"]):
    """Holds the children for the contests against one model. What fails in a child gives None."""

    def __init__(self, first: Blueprint, elements: Elements) -> None:
        self._first, self._elements = first, elements
        self._timer = Child(f"{__name__}:ContestService", {"OPENBLAS_NUM_THREADS": "1"})
        self._builders = [
            Child(Measurer.build_service, {"OPENBLAS_NUM_THREADS": "1"})
            for _ in range(min(usable_cores(), _MOST_BUILDERS))
        ]
        self._sent: dict[Value, int] = {}  # the constants that the timer has, with their numbers
        self._first_s: list[float] | None = None  # None until the timer has the first model
        for child in (self._timer, *self._builders):
            child.start()

    def __exit__(self, *_: object) -> None:
        for child in (self._timer, *self._builders):
            child.stop()

    def compile(self, answers: Iterable[Answer]) -> list[tuple[Answer, Built | None]]:
        """Compiles each answer as soon as it is yielded, so a search can go on meanwhile."""
        idle = SimpleQueue[Child]()
        for builder in self._builders:
            idle.put(builder)

        def attempt(answer: Answer) -> tuple[Answer, Built | None]:
            child, task = idle.get(), answer.task
            request = "build_whole", task.workload.program, answer.schedule, task.target
            try:
                return answer, child.request(*request, timeout_s=_BUILD_TIMEOUT_S)
            except _FAILURES:
                return answer, None
            finally:
                idle.put(child)

        threads = ThreadPoolExecutor(len(self._builders))
        try:
            return list(threads.map(attempt, answers))
        finally:
            threads.shutdown(cancel_futures=True)

    def roofline(self, target: Target) -> Roofline | None:
        with suppress(*_FAILURES):
            roofline: Roofline = self._timer.request("roofline", target, timeout_s=_TIMEOUT_S)
            return roofline
        return None

    def first_s(self) -> list[float] | None:
        """Gives the seconds of each layer of the first model."""
        if self._first_s is None:
            try:
                request = "begin", self._first, self._numbers(self._first)
                self._first_s = self._timer.request(*request, timeout_s=_TIMEOUT_RUNS * _TIMEOUT_S)
            except _FAILURES:
                self._replace_timer()
        return self._first_s

    def replace_first(self, first: Blueprint) -> None:
        self._first, self._first_s = first, None

    def hold(self, challenger: Blueprint, seconds: float, places: _Places = ()) -> Times | None:
        """Times a challenger against the first model, for about so many seconds.

        If it has other layers, `places` gives for each of them those of the first that it stands for.
        """
        if (first_s := self.first_s()) is None:
            return None
        try:
            request = "contest", challenger, self._numbers(challenger), seconds, places
            times: Times = self._timer.request(
                *request, timeout_s=_TIMEOUT_S + _TIMEOUT_RUNS * sum(first_s)
            )
        except _FAILURES:
            self._replace_timer()
            return None
        return times

    def _numbers(self, blueprint: Blueprint) -> dict[Value, int]:
        """Sends the timer those of a blueprint's constants that it lacks, and gives their numbers."""
        values = blueprint.weights()
        for value in values:
            if value not in self._sent:
                number = len(self._sent)
                self._timer.request("keep", number, self._elements(value), timeout_s=_TIMEOUT_S)
                self._sent[value] = number
        return {value: self._sent[value] for value in values}

    def _replace_timer(self) -> None:
        """Stops the timer, which a failure may have damaged. The next request starts another."""
        self._timer.stop()
        self._sent, self._first_s = {}, None
