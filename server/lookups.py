"""Answers lookups: from the database if the result is stored, and otherwise from the cost model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fastapi import HTTPException, Response

from codegen import GENERATOR_VERSION
from codegen.exports import check_format
from db.catalog import Stored
from db.damage import passing_over_damaged_pages
from db.jobs import JobOrder
from db.tokens import Token
from server.access import require_scope
from server.problems import problem, status_for
from server.replies import reply
from server.service import Service
from tensor_ir.entries import Entry
from tensor_ir.errors import InputError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tuner.answer import answer_json
from tuner.budget import DEFAULT_SECONDS
from tuner.messages import LookupOptions, LookupRequest, LookupsRequest

_CACHED_ANSWERS, _CACHED_SOURCE_CHARACTERS = 2000, 20_000


class NotStoredError(Exception):
    """The request needs more than stored answers. Nothing has been done for it yet.

    While its `cache_key` stays the same, so does the answer to the same request.
    """

    def __init__(self, cache_key: str | None = None) -> None:
        self.cache_key = cache_key


class Lookups:
    """Answers single and bulk lookups.

    With `only_stored`, it raises NotStoredError in place of predicting, exporting or queueing.
    Workloads are parsed inside `parsing()`, which may interrupt that.
    """

    def __init__(
        self,
        service: Service,
        only_stored: bool = False,
        parsing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._service, self._only_stored, self._parsing = service, only_stored, parsing
        self._cache: dict[object, dict[str, Any]] = {}  # the last used last

    def one(self, body: LookupRequest, token: Token | None) -> Response:
        """Answers one lookup. With `tune_on_miss`, a missing or stale result also queues a job."""
        target = self._target(body, token)
        with self._parsing():
            task = _keyed(Entry.parse(body.workload).workload, target)
        stored = self._service.catalog.stored(task)
        if self._only_stored and _needs_work(stored, body):
            changes = None if body.tune_on_miss else self._changes()
            raise NotStoredError(None if changes is None else f"{changes} {target!r}")
        queued = self._queue_job([task] if body.tune_on_miss and not _is_fresh(stored) else [])
        try:
            return reply(self._answer(task, stored, body) | queued)
        except HTTPException as error:
            return problem(error.status_code, error.detail, error.headers, **queued)

    def many(self, body: LookupsRequest, token: Token | None) -> Response:
        """Answers a bulk lookup, in which a bad or missing workload gets an error of its own."""
        target = self._target(body, token)
        with self._parsing():
            parsed = [_task_or_error(description, target) for description in body.workloads]
        tasks = {task.key: task for task in parsed if isinstance(task, Task)}
        stored = {key: self._service.catalog.stored(task) for key, task in tasks.items()}
        if self._only_stored and any(_needs_work(one, body) for one in stored.values()):
            raise NotStoredError
        misses = [task for key, task in tasks.items() if not _is_fresh(stored[key])]
        queued = self._queue_job(misses if body.tune_on_miss else [])
        results: list[dict[str, Any]] = []
        for task in parsed:
            try:
                if isinstance(task, InputError):
                    raise task
                results.append(self._answer(task, stored[task.key], body))
            except HTTPException as error:
                results.append({"error": error.detail, "status": error.status_code})
            except InputError as error:
                results.append({"error": str(error), "status": status_for(error)})
        return reply({"results": results} | queued)

    def _target(self, options: LookupOptions, token: Token | None) -> BaseTarget:
        """Checks the request's options, and gives its target."""
        if options.format is not None:
            check_format(options.format)
        if options.tune_on_miss:
            require_scope(token, "tune")
        return self._service.target(options.target, options.threads)

    def _answer(self, task: Task, stored: Stored | None, options: LookupOptions) -> dict[str, Any]:
        """Gives the answer's JSON, or raises a 404 if none is as good a match as was asked for."""
        answer = None
        if stored and options.format is None:
            is_stale = not _is_fresh(stored)
            latency_s = None if is_stale else stored.latency_s
            answer = answer_json(task, stored.schedule, "exact", latency_s, is_stale)
        elif stored or options.match != "exact":
            answer = self._worked_out(task, options)
        is_miss = answer is None or (answer["match"], options.match) == ("predicted", "nearest")
        self._service.grades.append("miss" if is_miss or not answer else answer["match"])
        if answer is None or is_miss:
            what = "this workload or any like it" if answer else "this workload"
            raise HTTPException(404, f"nothing is stored for {what} on {task.target}")
        return answer

    def _queue_job(self, misses: Sequence[Task]) -> dict[str, str]:
        """Queues one job for all the misses, and gives the field of the reply that names it."""
        if not misses:
            return {}
        entries, target = [Entry(task.workload) for task in misses], misses[0].target
        self._service.require_enough_memory(entries, target)
        seconds = min(DEFAULT_SECONDS * len(misses), self._service.settings.max_seconds)
        return {"job_id": self._service.submit(JobOrder(entries, target, seconds)).id}

    def _worked_out(self, task: Task, options: LookupOptions) -> dict[str, Any]:
        """Gives an answer that takes more than reading a row, cached until the next change."""
        changes, arguments = self._changes(), (options.match == "predicted", options.format)
        # An export uses the caller's names, which the task's key leaves out.
        key = changes, task.key, task.target, *arguments, options.format and repr(task.workload)
        answer = self._cache.pop(key, None) or self._service.work.look_up(task, *arguments)
        if changes is not None and len(answer.get("source", "")) < _CACHED_SOURCE_CHARACTERS:
            self._cache[key] = answer
        if len(self._cache) > _CACHED_ANSWERS:
            del self._cache[next(iter(self._cache))]
        return answer | {"name": task.workload.name}

    def _changes(self) -> int | None:
        with passing_over_damaged_pages():
            return self._service.catalog.changes()
        return None


def _keyed(workload: Workload, target: BaseTarget) -> Task:
    """Gives the task with its key worked out, since that takes longer the larger the program is."""
    task = Task(workload, target)
    assert task.key
    return task


def _task_or_error(description: object, target: BaseTarget) -> Task | InputError:
    try:
        return _keyed(Entry.parse(description).workload, target)
    except InputError as error:
        return error


def _is_fresh(stored: Stored | None) -> bool:
    return stored is not None and stored.generator_version == GENERATOR_VERSION


def _needs_work(stored: Stored | None, options: LookupOptions) -> bool:
    """Tells whether the request takes more than reading its stored result."""
    if options.tune_on_miss and not _is_fresh(stored):
        return True
    return options.format is not None if stored else options.match != "exact"
