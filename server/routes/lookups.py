"""Lookups. A stored answer is read at once; anything else comes from a child, through a cache."""

from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from codegen import GENERATOR_VERSION
from codegen.exports import check_format
from db.catalog import Stored, WouldWaitError
from db.jobs import JobOrder
from search_space.entries import Entry
from search_space.errors import DatabaseError, InputError
from search_space.task import AnyTarget, Task
from search_space.workload import Workload
from server.access import require_scope, token_of
from server.problems import problem
from server.replies import reply
from server.routes.jobs import require_room
from server.service import Service
from tuner.answer import answer_json
from tuner.budget import DEFAULT_SECONDS
from tuner.messages import LookupAnswer, LookupAnswers, LookupOptions, LookupRequest, LookupsRequest

_QUICK_BODY_BYTES = 3000  # a longer workload takes milliseconds to parse, so a thread does that
_CACHED_ANSWERS, _CACHED_SOURCE_CHARACTERS = 2000, 20_000


class _Lookups:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._cache: dict[object, dict[str, Any]] = {}  # the last used last

    async def target(self, options: LookupOptions, request: Request) -> AnyTarget:
        """It checks the other options too."""
        if options.format is not None:
            check_format(options.format)
        if options.tune_on_miss:
            require_scope(token_of(request), "tune")
        known = self._service.known_target(options.target, options.threads)
        return known or await run_in_threadpool(
            self._service.target, options.target, options.threads
        )

    async def stored(self, task: Task) -> Stored | None:
        try:
            return self._service.catalog.stored_at_once(task.key)
        except WouldWaitError:
            return (await run_in_threadpool(self._service.catalog.stored, [task.key])).get(task.key)

    async def answer(
        self, task: Task, stored: Stored | None, options: LookupOptions
    ) -> dict[str, Any]:
        """Raises a 404 if there is none of the grade that was asked for."""
        answer = None
        if stored and options.format is None:
            is_stale = stored.generator_version != GENERATOR_VERSION
            answer = answer_json(
                task, stored.schedule, "exact", None if is_stale else stored.latency_s, is_stale
            )
        elif stored or options.match != "exact":
            answer = await self._worked_out(task, options)
        is_miss = answer is None or (answer["match"], options.match) == ("predicted", "nearest")
        self._service.metrics.lookups.labels(
            "miss" if is_miss or not answer else answer["match"]
        ).inc()
        if answer is None or is_miss:
            what = "this workload" + " or any like it" * bool(answer)
            raise HTTPException(404, f"nothing is stored for {what} on {task.target}")
        return answer

    async def queued(self, misses: list[Task]) -> dict[str, str]:
        """One job for all of them."""

        def submit() -> str:
            entries, target = [Entry(task.workload) for task in misses], misses[0].target
            require_room(self._service, entries, target)
            seconds = min(DEFAULT_SECONDS * len(misses), self._service.settings.max_seconds)
            return self._service.submit(JobOrder(entries, target, seconds)).id

        return {"job_id": await run_in_threadpool(submit)} if misses else {}

    async def _worked_out(self, task: Task, options: LookupOptions) -> dict[str, Any]:
        changes = await run_in_threadpool(self._service.catalog.changes)
        arguments = options.match == "predicted", options.format
        # An export uses the caller's names, which the task's key leaves out.
        key = changes, task.key, task.target, *arguments, options.format and repr(task.workload)
        answer = self._cache.pop(key, None) or await self._service.predictors.call(
            "look_up", task, *arguments
        )
        if len(answer.get("source", "")) < _CACHED_SOURCE_CHARACTERS:
            self._cache[key] = answer
        if len(self._cache) > _CACHED_ANSWERS:
            del self._cache[next(iter(self._cache))]
        return answer | {"name": task.workload.name}


def _is_fresh(stored: Stored | None) -> bool:
    return stored is not None and stored.generator_version == GENERATOR_VERSION


def add_routes(app: FastAPI, service: Service) -> None:
    lookups = _Lookups(service)

    @app.post("/v1/lookup", response_model=LookupAnswer, tags=["lookups"])
    async def look_up(body: LookupRequest, request: Request) -> Response:
        """Gives the stored schedule, else an adapted or a predicted one. It never measures."""
        target = await lookups.target(body, request)
        if len(await request.body()) < _QUICK_BODY_BYTES:
            task = Task(Workload.parse(body.workload), target)
        else:
            task = Task(await run_in_threadpool(Workload.parse, body.workload), target)
        stored = await lookups.stored(task)
        queued = await lookups.queued([task] if body.tune_on_miss and not _is_fresh(stored) else [])
        try:
            return reply(await lookups.answer(task, stored, body) | queued)
        except HTTPException as error:
            return problem(error.status_code, error.detail, error.headers, **queued)

    @app.post("/v1/lookups", response_model=LookupAnswers, tags=["lookups"])
    async def look_up_many(body: LookupsRequest, request: Request) -> Response:
        """Gives an answer or an error for each workload."""
        target = await lookups.target(body, request)

        def read() -> tuple[list[Task | InputError], dict[str, Stored]]:
            parsed: list[Task | InputError] = []
            for description in body.workloads:
                try:
                    parsed.append(Task(Entry.parse(description).workload, target))
                except InputError as error:
                    parsed.append(error)
            return parsed, service.catalog.stored([t.key for t in parsed if isinstance(t, Task)])

        tasks, stored = await run_in_threadpool(read)
        misses = {
            t.key: t for t in tasks if isinstance(t, Task) and not _is_fresh(stored.get(t.key))
        }
        queued = await lookups.queued(list(misses.values()) if body.tune_on_miss else [])
        results: list[dict[str, Any]] = []
        for task in tasks:
            try:
                if isinstance(task, InputError):
                    raise task
                results.append(await lookups.answer(task, stored.get(task.key), body))
            except HTTPException as error:
                results.append({"error": error.detail, "status": error.status_code})
            except InputError as error:
                results.append(
                    {
                        "error": str(error),
                        "status": 503 if isinstance(error, DatabaseError) else 422,
                    }
                )
        return reply({"results": results} | queued)
