"""Looks up and compiles the kernels of a model, on all the cores that this process may use."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from cost_model.xgboost_import import claim_process
from db.connection import Database
from db.results import Results
from measure.building import AnyBinary
from measure.child import Child, ChildDiedError, ChildTimeoutError, RequestFailedError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tilewright_runtime.machine import usable_cores
from tuner.answer import Answer
from tuner.backends import backend_for
from tuner.collector import collector_paused
from tuner.lookup import lookup, stored_answer

Location: TypeAlias = str | os.PathLike[str]
_Work: TypeAlias = Task | Answer  # a task is looked up first, and an answer is only compiled

_MOST_CHILDREN = 7
_EFFORT_PER_CHILD = 400  # a child takes about as long to start as lookups of this much effort
_CHILD_TIMEOUT_S = 120.0
_WARM_CACHE_SHARE = (
    0.5  # of the last cache: weights up to this size stay there beside the activations
)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Compiled(NamedTuple):
    """A schedule for one workload, with its machine code."""

    answer: Answer
    binary: AnyBinary


def _looked_up(task: Task, results: Results | None, has_cold_weights: bool) -> Answer:
    """Gives what was the fastest inside a model, or else what any lookup gives."""
    if results and (chosen := results.model_choice(task)):
        return Answer(task, chosen.schedule, "exact", chosen.latency_s)
    return lookup(task, results, has_cold_weights=has_cold_weights)


@collector_paused()
def _compiled(work: _Work, results: Results | None, has_cold_weights: bool) -> Compiled:
    answer = _looked_up(work, results, has_cold_weights) if isinstance(work, Task) else work
    binary = backend_for(answer.task.target).binary(answer.plan)
    return Compiled(replace(answer), binary)  # the copy has no cached plan, so it is small to send


class LookupService:
    """What each child runs: it looks up and compiles the kernels that it is sent."""

    def __init__(self) -> None:
        claim_process()
        self._results: Results | None = None

    def compiled(self, work: _Work, database: Location | None, has_cold_weights: bool) -> Compiled:
        if database is not None and self._results is None:
            self._results = Results(Database(database))
        return _compiled(work, self._results, has_cold_weights)


class KernelBuilder(AbstractContextManager["KernelBuilder"]):
    """Gives compiled kernels for workloads, and builds each distinct one once.

    `database` is None if there is none yet. `ask_server` gives a server's answers, with None for a
    workload that is to be looked up here.
    """

    def __init__(
        self,
        target: BaseTarget,
        database: Location | None,
        ask_server: Callable[[Sequence[Workload]], Sequence[Answer | None]] | None = None,
    ) -> None:
        self.target, self._database, self._ask_server = target, database, ask_server
        self._stack = ExitStack()
        self.results = (
            None if database is None else Results(self._stack.enter_context(Database(database)))
        )
        self.has_cold_weights = False
        self._children: list[Child] = []
        self._found: dict[str, Compiled] = {}  # by the workload's key

    def __exit__(self, *_: object) -> None:
        self.stop_children()
        self._stack.close()

    def expect_weights(self, size_bytes: int) -> None:
        """Says how large the model's weights are, since large ones come from memory on each run."""
        self.has_cold_weights = size_bytes > _WARM_CACHE_SHARE * self.target.last_cache_bytes

    def start_children(self, kernels: int) -> None:
        """Starts as many children as are worthwhile for so many kernels. They load in the background."""
        effort = kernels * backend_for(self.target).lookup_effort
        wanted = min(usable_cores() - 1, _MOST_CHILDREN, kernels - 1, effort // _EFFORT_PER_CHILD)
        while len(self._children) < wanted:
            self._children.append(Child(f"{__name__}:LookupService", _ONE_THREAD))
            self._children[-1].start()

    def stop_children(self) -> None:
        while self._children:
            self._children.pop().stop()

    def look_up(self, workloads: Sequence[Workload]) -> list[Compiled]:
        """Gives a kernel for each workload. Those that compute the same get the same one."""
        distinct = list({w.key: w for w in workloads if w.key not in self._found}.values())
        answers = self._ask_server(distinct) if self._ask_server else [None] * len(distinct)
        work = [answer or Task(w, self.target) for w, answer in zip(distinct, answers, strict=True)]
        self._found.update(zip((w.key for w in distinct), self._run(work), strict=True))
        return [self._found[workload.key] for workload in workloads]

    def forget(self) -> None:
        """Drops what was looked up so far, which tuning has made out of date."""
        self._found.clear()

    def tuned(self, workloads: Sequence[Workload]) -> list[Answer | None]:
        """Gives the stored winner of each workload as it is now, or None for one that has none."""
        if self._ask_server:
            return [a if a and a.match == "exact" else None for a in self._ask_server(workloads)]
        return [stored_answer(Task(workload, self.target), self.results) for workload in workloads]

    def compile(self, answers: Sequence[Answer]) -> list[Compiled]:
        """Compiles given schedules."""
        return self._run(answers)

    def _run(self, work: Sequence[_Work]) -> list[Compiled]:
        """Shares the work between this process and the children, each taking the next when it is free.

        The longest programs go first, so that nobody is left alone with one at the end.
        """
        self.start_children(len(work))
        waiting = deque(sorted(enumerate(work), key=lambda item: -_stage_count(item[1])))
        done: dict[int, Compiled] = {}
        here = partial(_compiled, results=self.results, has_cold_weights=self.has_cold_weights)

        def feed(child: Child) -> None:
            # What a child fails at is done again below, where any error is raised as itself.
            with suppress(IndexError, ChildDiedError, ChildTimeoutError, RequestFailedError):
                while True:
                    number, one = waiting.popleft()
                    done[number] = child.request(
                        "compiled",
                        one,
                        self._database,
                        self.has_cold_weights,
                        timeout_s=_CHILD_TIMEOUT_S,
                    )

        with ThreadPoolExecutor(_MOST_CHILDREN) as threads:
            for child in self._children:
                threads.submit(feed, child)
            try:
                for number, one in _taken_from_the_left(waiting):
                    done[number] = here(one)
            finally:
                waiting.clear()
        return [done.get(number) or here(one) for number, one in enumerate(work)]


def _stage_count(work: _Work) -> int:
    return len((work if isinstance(work, Task) else work.task).workload.program.stages)


def _taken_from_the_left(waiting: deque[tuple[int, _Work]]) -> Iterator[tuple[int, _Work]]:
    """Empties a queue that other threads take from too."""
    while True:
        try:
            item = waiting.popleft()
        except IndexError:
            return
        yield item
