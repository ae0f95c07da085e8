"""What `model train` and `model eval` do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cost_model.prior import shipped_prior
from cost_model.scoring import Score
from db.learning import Learning
from tensor_ir.errors import InputError
from tensor_ir.fields import choice
from tensor_ir.targets.host_cpu import host_target
from tilewright.cli import reports
from tilewright.cli.model_plots import draw_plots, import_figure
from tilewright.storage import database_location, existing_results
from tuner.backends import BACKENDS
from tuner.training import evaluation
from tuner.training.refreshing import load_examples, refresh

_SHOWN_FEATURES = 10


@contextmanager
def _learning(kind: str, db: str | None) -> Iterator[Learning]:
    choice("kind", kind, BACKENDS, InputError)
    with existing_results(db) as results:
        if results is None or not results.learning.count(kind):
            raise InputError(f"{database_location(db)} has no {kind} trials; tune something first")
        yield results.learning


def _described(score: Score) -> str:
    return (
        f"rank correlation {score.rank_correlation:.3f}, regret {score.top1_regret:.1%} for its "
        f"first pick and {score.top8_regret:.1%} for the best of eight"
    )


def train(kind: str, db: str | None, as_json: bool) -> None:
    with _learning(kind, db) as learning:
        attempt = refresh(learning, kind, host_target().cores)
    if as_json:
        scores = {
            "old": attempt.old and attempt.old._asdict(),
            "new": attempt.new and attempt.new._asdict(),
        }
        print(reports.as_json(vars(attempt) | scores))
        return
    rows = {"trials": f"{attempt.trials:,} of {attempt.workloads} workload(s)"}
    verdict = "the old model stays: judging a new one needs trials of at least 2 workloads"
    if attempt.old and attempt.new:
        rows |= {
            "held out": f"{attempt.held_out} workload(s)",
            "old model": _described(attempt.old),
            "new model": _described(attempt.new),
        }
        verdict = "the old model stays, as it ranks better"
    stored = "the new model was trained on all the trials, and stored"
    print(reports.table(rows | {"result": stored if attempt.is_accepted else verdict}))


def evaluate(kind: str, folds: int, plots: str | None, db: str | None, as_json: bool) -> None:
    if plots is not None:
        import_figure()  # before the work, not after it
    with _learning(kind, db) as learning:
        examples = load_examples(learning, kind)
    found = evaluation.evaluate(examples, shipped_prior(kind), folds, host_target().cores)
    drawn = [] if plots is None else [str(path) for path in draw_plots(found, Path(plots))]
    if as_json:
        models = {name: judged.mean._asdict() for name, judged in found.models.items()}
        print(reports.as_json(vars(found) | {"models": models, "plots": drawn}))
        return
    shares = [f"{name} {share:.0%}" for name, share in found.importance.items()]
    rows = {"trials": f"{found.trials:,} of {found.workloads} workloads, in {found.folds} folds"}
    rows |= {name: _described(judged.mean) for name, judged in found.models.items()}
    rows["features by gain"] = ", ".join(shares[:_SHOWN_FEATURES]) or "none"
    print(reports.table(rows | ({"plots": ", ".join(drawn)} if drawn else {})))
