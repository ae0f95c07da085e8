"""Offers the Python API against a server, as `Client`."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias
from urllib.parse import quote

from tensor_ir.entries import Entry, parse_entries
from tensor_ir.errors import InputError, ServerError, TilewrightError, TuningError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.targets.matching import is_absent_kind, is_hardware_id
from tensor_ir.workload import Workload
from tilewright.transport import Transport, error_for
from tuner.answer import Answer
from tuner.backends import kernel_for
from tuner.budget import Budget
from tuner.kernels import Kernel
from tuner.parameters.best import BestConfig

Work: TypeAlias = Workload | Mapping[str, Any]
Where: TypeAlias = BaseTarget | Mapping[str, Any] | str
Document: TypeAlias = dict[str, Any]
JobRef: TypeAlias = str | Mapping[str, Any]  # an id, or what `submit` gave

_ACTIVE = ("queued", "running")
_LOOKUPS_AT_ONCE = 500
# The pause between looks at a job grows by a share of the time that has been waited.
_FIRST_POLL_S, _POLL_SHARE, _LONGEST_POLL_S = 0.1, 0.02, 2.0


class Client(AbstractContextManager["Client"]):
    """A connection to a server that tunes and looks up kernels, which are then compiled here.

    The targets `cpu` and `cuda` mean this machine's, as elsewhere in Python. With no GPU here,
    `cuda` means any worker's. Jobs, trials and listings come back as the REST API's JSON objects.
    """

    def __init__(
        self, url: str, token: str | None = None, *, timeout_s: float = 300, patience_s: float = 60
    ) -> None:
        """The token defaults to $TILEWRIGHT_TOKEN. `patience_s` is for a server that restarts."""
        self._transport = Transport(url, token, timeout_s, patience_s)
        self.url, self.request = self._transport.url, self._transport.json

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def tune(self, workload: Work, seconds: float | None = None, **options: Any) -> Kernel:
        """Submits a job, waits for it and gives its kernel. It takes the options of `submit`."""
        parsed = Workload.parse(workload)
        job = self.wait(self.submit([parsed], seconds, **options))
        return kernel_for(answer_of(parsed, job))

    def lookup(self, workload: Work, **options: Any) -> Kernel:
        """Gives the server's kernel for a workload, without measuring.

        The options are `target`, `threads`, `match` and `tune_on_miss`.
        """
        parsed = Workload.parse(workload)
        return kernel_for(Answer.from_json(parsed, self.lookup_json(parsed, **options)))

    def lookup_json(
        self, workload: Work, *, target: Where = "cpu", threads: int | None = None, **options: Any
    ) -> Document:
        """Gives the server's answer to a lookup as JSON, and compiles nothing."""
        body = {
            "workload": _asked(Workload.parse(workload), options),
            **_targeted(target, threads),
            **options,
        }
        return dict(self.request("POST", "/v1/lookup", body))

    def lookups(
        self,
        workloads: Sequence[Work],
        *,
        target: Where = "cpu",
        threads: int | None = None,
        **options: Any,
    ) -> list[Kernel | TilewrightError]:
        """Gives each workload's kernel, or the error that `lookup` would have raised for it."""
        found: dict[int, Kernel | TilewrightError] = {}
        parsed: list[tuple[int, Workload]] = []
        for position, description in enumerate(workloads):
            try:
                parsed.append((position, Workload.parse(description)))
            except InputError as error:
                found[position] = error
        for start in range(0, len(parsed), _LOOKUPS_AT_ONCE):
            part = parsed[start : start + _LOOKUPS_AT_ONCE]
            body = {
                "workloads": [_asked(w, options) for _, w in part],
                **_targeted(target, threads),
                **options,
            }
            results = self.request("POST", "/v1/lookups", body)["results"]
            for (position, workload), result in zip(part, results, strict=True):
                found[position] = (
                    error_for(result["status"], result["error"])
                    if "error" in result
                    else kernel_for(Answer.from_json(workload, result))
                )
        return [found[position] for position in sorted(found)]

    def submit(
        self,
        workloads: Work | Sequence[object],
        seconds: float | None = None,
        *,
        trials: int | None = None,
        target: Where = "cpu",
        threads: int | None = None,
        seed: int = 0,
        priority: int = 0,
        idempotency_key: str | None = None,
        name: str | None = None,
    ) -> Document:
        """Queues a job with one budget for all the workloads, and gives it without waiting.

        Each workload may have a `count`. A repeat with the same `idempotency_key` gets the same
        job. Without a `name`, the job is called after its first workload.
        """
        entries = parse_entries(
            [workloads] if isinstance(workloads, Workload | Mapping) else workloads
        )
        body = {"workloads": [entry.as_asked() for entry in entries], **_targeted(target, threads)}
        body |= {**vars(Budget.parse(seconds, trials)), "seed": seed, "priority": priority}
        body |= {"name": name} if name else {}
        headers = {"Idempotency-Key": quote(idempotency_key or uuid.uuid4().hex)}
        return dict(self.request("POST", "/v1/jobs", body, headers=headers))

    def job(self, job: JobRef) -> Document:
        """Gives a job's state, and the result so far for each of its workloads."""
        return dict(self.request("GET", _job_path(job)))

    def cancel(self, job: JobRef) -> Document:
        """Cancels a job and gives its state. A running one first stores its best so far."""
        return dict(self.request("POST", f"{_job_path(job)}/cancel"))

    def summary(self, job: JobRef) -> Document:
        """Gives a table of each workload's count, latency and share of the job's total."""
        return dict(self.request("GET", f"{_job_path(job)}/summary"))

    def wait(self, job: JobRef, timeout_s: float | None = None) -> Document:
        """Gives the job once it has ended. After a TimeoutError, the job itself goes on."""
        started = time.monotonic()
        while (status := self.job(job))["state"] in _ACTIVE:
            waited_s = time.monotonic() - started
            if timeout_s is not None and waited_s >= timeout_s:
                cause = f", waiting for {status['waiting_for']}" if status["waiting_for"] else ""
                raise TimeoutError(f"job {status['id']} is still {status['state']}{cause}")
            time.sleep(min(_FIRST_POLL_S + waited_s * _POLL_SHARE, _LONGEST_POLL_S))
        return status

    def events(self, job: JobRef, after: int = 0) -> Iterator[Document]:
        """Yields a job's events after number `after`, each once, until the job has ended.

        A broken connection is resumed.
        """
        has_ended = False
        while True:
            for event in self._transport.events(f"{_job_path(job)}/events", after):
                after = event["id"]
                yield event
                if event["event"] == "state" and event["state"] not in _ACTIVE:
                    return
            if has_ended:
                return
            has_ended = self.job(job)["state"] not in _ACTIVE

    def jobs(self, state: str | None = None) -> Iterator[Document]:
        """Yields all jobs, or those in one state, the newest first."""
        return self._transport.items("/v1/jobs", state=state)

    def trials(self, job: JobRef) -> Iterator[Document]:
        """Yields a job's trials, the oldest first."""
        return self._transport.items(f"{_job_path(job)}/trials")

    def schedules(
        self, name: str | None = None, target: str | None = None, search: str | None = None
    ) -> Iterator[Document]:
        """Yields the stored results, the latest first.

        `name` may be a part of any of a result's names. `search` has words that must all be among
        its names, its op, its tensors and its sizes.
        """
        return self._transport.items("/v1/schedules", name=name, target=target, q=search)

    def export(self, schedule_id: str, format: str, workload: Work | None = None) -> str:
        """Gives a stored result as source code in `format`.

        It has the names and order of inputs of `workload`, or else those it was tuned with.
        """
        path = f"/v1/schedules/{quote(schedule_id, '')}/export/{quote(format, '')}"
        if workload is None:
            return self._transport.send("GET", path).text
        body = {"workload": Workload.parse(workload).to_json()}
        return self._transport.send("POST", path, body).text

    def workers(self) -> list[Document]:
        return list(self._transport.items("/v1/workers"))

    def targets(self) -> list[Document]:
        return list(self._transport.items("/v1/targets"))

    def revoke_token(self, token_id: str) -> None:
        self._transport.send("DELETE", f"/v1/tokens/{quote(token_id, '')}")

    def tune_parameters(
        self,
        configs: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]],
        measure: Callable[[dict[str, Any]], float | None],
        trials: int = 100,
        seed: int = 0,
        *,
        key: str,
        device: str,
        constraints: Sequence[str] = (),
    ) -> BestConfig:
        """Works like `tw.tune_parameters`, but the server searches and stores while you measure."""
        space = (
            {k: list(v) for k, v in configs.items()}
            if isinstance(configs, Mapping)
            else list(configs)
        )
        definition = {
            "key": key,
            "device": device,
            "configs": space,
            "constraints": list(constraints),
        }
        study = self.request("POST", "/v1/studies", definition | {"seed": seed})
        path = f"/v1/studies/{study['id']}"
        for _ in range(trials):
            if not (asked := self.request("POST", f"{path}/ask", {"count": 1})["configs"]):
                break
            latency_s = measure(dict(asked[0]))
            result = {
                "config": asked[0],
                "latency_s": None if latency_s is None else float(latency_s),
            }
            study = self.request("POST", f"{path}/tell", {"results": [result]})
        if study["best"] is None:
            raise TuningError(f"all {study['trials']} configurations that were tried failed")
        return BestConfig(**study["best"])


def answer_of(workload: Workload, job: Mapping[str, Any]) -> Answer:
    """Gives the answer of an ended job with one workload, or raises TuningError if it has none."""
    (result,) = job["results"]
    if result is None or "error" in result:
        raise TuningError(job["error"] or f"job {job['id']} was cancelled before it had a result")
    return Answer.from_json(workload, result)


def _asked(workload: Workload, options: Mapping[str, Any]) -> Document:
    """Gives a lookup's workload as JSON. If a job may come of it, that includes its op."""
    return Entry(workload).as_asked() if options.get("tune_on_miss") else workload.to_json()


def _job_path(job: JobRef) -> str:
    if not (job_id := job if isinstance(job, str) else job["id"]):
        raise ServerError("there is no job with this id", 404)
    return f"/v1/jobs/{quote(job_id, '')}"


def _targeted(target: Where, threads: int | None) -> Document:
    """Gives a request's target: a full description, unless only the server can resolve it."""
    if is_absent_kind(target) or is_hardware_id(target):
        return {"target": target, "threads": threads}
    return {"target": resolve_target(target, threads).to_json()}
