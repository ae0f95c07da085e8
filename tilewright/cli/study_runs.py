"""What `study run` does."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from db.studies import Config
from tensor_ir.errors import TuningError
from tilewright.cli import inputs, reports
from tilewright.cli.request import INTERRUPTED, refuse_both
from tilewright.progress import live_line
from tuner.budget import Budget, check_seed
from tuner.parameters.best import BestConfig
from tuner.parameters.effects import shown_value
from tuner.programs.running import Run, Searcher, run_study
from tuner.programs.study_file import StudyFile, read_study_file
from tuner.units import format_seconds

_ENDINGS = {
    "budget": "",
    "exhausted": "; no configuration is left to try",
    "interrupted": "; interrupted, so this is the best so far",
}


class _RemoteSearcher:
    """A study on a server. `request` is a client's."""

    def __init__(
        self, request: Callable[..., Any], definition: Config, hold_s: float | None
    ) -> None:
        self._request, self._hold = request, {"hold_s": hold_s} if hold_s else {}
        self._status = request("POST", "/v1/studies", definition)

    def _post(self, action: str, body: Config) -> Any:
        return self._request("POST", f"/v1/studies/{self._status['id']}/{action}", body)

    @property
    def best(self) -> BestConfig | None:
        return BestConfig(**best) if (best := self._status["best"]) else None

    @property
    def trials(self) -> int:
        return int(self._status["trials"])

    def ask(self) -> list[Config]:
        return list(self._post("ask", self._hold)["configs"])

    def tell(self, config: Config, latency_s: float | None, detail: str) -> None:
        result = {"config": config, "latency_s": latency_s, "detail": detail}
        self._status = self._post("tell", {"results": [result]})

    def release(self, configs: Sequence[Config]) -> None:
        self._post("release", {"configs": configs})


@contextmanager
def _searcher(
    study: StudyFile, device: str, seed: int, db: str | None, server: str | None, budget: Budget
) -> Iterator[Searcher]:
    definition: Config = {"configs": study.parameters, "constraints": study.constraints}
    definition |= {"key": study.key, "device": device, "seed": seed}
    if server is None:
        from tilewright.study import Study

        with Study(**definition, db=db) as local:
            yield local
    else:
        from tilewright.client import Client

        with Client(server) as client:
            yield _RemoteSearcher(client.request, definition, budget.seconds and budget.allowance_s)


def run(
    file: Path, budget: Budget, name: str | None, device: str | None, seed: int,
    db: str | None, server: str | None, as_json: bool, quiet: bool,
) -> int:  # fmt: skip
    """Runs a study, prints its report, and gives the exit status."""
    refuse_both(server, db=db)
    study = read_study_file(inputs.read_bytes(str(file)), file.expanduser(), name)
    device = inputs.read_target("cpu", None).name if device is None else device
    if study.unused:
        print(f"No command uses {', '.join(study.unused)}.", file=sys.stderr)
    with _searcher(study, device, check_seed(seed), db, server, budget) as searcher:
        earlier = searcher.trials
        resumed = f", after {earlier} stored trial(s)" if earlier else ""
        with live_line(f"Tuning {study.key} on {device}{resumed}", quiet) as show:

            def show_run(run: Run) -> None:
                used = budget.used(run.elapsed_s, len(run.results))
                show(run.elapsed_s, used, f"{_counts(run)}{_best_so_far(searcher.best)}")

            done = run_study(study, searcher, budget, time.monotonic(), show_run)
        best = searcher.best
    if best or as_json:
        about = {"key": study.key, "device": device}
        print((_as_json if as_json else _as_text)(about, best, done, earlier))
    if done.ending == "interrupted":
        return INTERRUPTED
    if best is None:
        raise TuningError(_why_none(done, earlier))
    return 0


def _setting(config: Config) -> str:
    return " ".join(f"{name}={shown_value(value)}" for name, value in config.items())


def _counts(run: Run) -> str:
    failed = f" ({len(run.failures)} failed)" if run.failures else ""
    return f"{len(run.results)} trials{failed} in {run.elapsed_s:.1f} s"


def _best_so_far(best: BestConfig | None) -> str:
    return f", best {format_seconds(best.latency_s)} with {_setting(best.config)}" if best else ""


def _as_json(about: Config, best: BestConfig | None, run: Run, earlier: int) -> str:
    counts = {"trials": len(run.results), "failures": len(run.failures), "earlier_trials": earlier}
    ending = {"elapsed_s": run.elapsed_s, "ending": run.ending}
    results = {"results": [result._asdict() for result in run.results]}
    return reports.as_json({"best": best and best._asdict()} | about | counts | ending | results)


def _as_text(about: Config, best: BestConfig | None, run: Run, earlier: int) -> str:
    assert best
    stored = f", after {earlier} stored earlier" if earlier else ""
    rows = {
        "best": _setting(best.config),
        "latency": format_seconds(best.latency_s),
        "trials": f"{_counts(run)}{stored}{_ENDINGS[run.ending]}",
    }
    if run.failures:
        last = run.failures[-1]
        rows["last failure"] = f"{_setting(dict(last.config))}: {last.detail.splitlines()[0]}"
    return reports.table(rows | {"stored": f"as {about['key']}, for {about['device']}"})


def _why_none(run: Run, earlier: int) -> str:
    if run.failures:
        last = run.failures[-1]
        return (
            f"all {len(run.failures)} configuration(s) that were tried failed. The last, "
            f"{_setting(dict(last.config))}, in its {last.detail}"
        )
    if run.ending == "exhausted":
        return f"all {earlier} stored trial(s) failed; to try them again, give another --name"
    return f"no configuration finished within {run.elapsed_s:.1f} s; give it more --seconds"
