"""The plots of `model eval`."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

from tensor_ir.errors import InputError
from tuner.training.evaluation import Evaluation

_SHOWN_FEATURES = 20


def import_figure() -> Any:
    try:
        return importlib.import_module("matplotlib.figure").Figure
    except ImportError:
        raise InputError("plots need Matplotlib; pip install 'tilewright[plots]'") from None


def draw_plots(evaluation: Evaluation, folder: Path) -> list[Path]:
    paths = []
    for name, draw in (("ranking", _ranking), ("regret", _regret), ("features", _features)):
        figure = import_figure()(figsize=(9, 4.5), layout="constrained")
        draw(figure, evaluation)
        paths.append(folder / f"{name}.png")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            figure.savefig(paths[-1], dpi=110)
        except OSError as error:
            raise InputError(f"cannot write {paths[-1]}: {error.strerror}") from None
    return paths


def _ranking(figure: Any, evaluation: Evaluation) -> None:
    panels = figure.subplots(1, len(evaluation.models), sharex=True, sharey=True)
    for axes, (name, judged) in zip(panels, evaluation.models.items(), strict=True):
        axes.scatter(judged.predicted, judged.measured, s=3, alpha=0.15, linewidths=0)
        axes.set(title=name, xscale="log", yscale="log", xlim=(0.95, 6), ylim=(0.95, 6))
    figure.supxlabel("predicted latency over the task's least")
    figure.supylabel("measured latency over the task's least")


def _regret(figure: Any, evaluation: Evaluation) -> None:
    axes = figure.subplots()
    for name, judged in evaluation.models.items():
        regrets = np.sort([100 * score.top1_regret for score in judged.scores])
        axes.step(regrets, np.arange(1, len(regrets) + 1) / len(regrets), where="post", label=name)
    axes.set(xlabel="the first pick is slower than the best by at most (%)", xlim=(0, 100))
    axes.set(ylabel="share of the tasks", ylim=(0, 1))
    axes.legend()


def _features(figure: Any, evaluation: Evaluation) -> None:
    shown = list(evaluation.importance.items())[:_SHOWN_FEATURES][::-1]
    axes = figure.subplots()
    axes.barh([name for name, _ in shown], [100 * share for _, share in shown])
    axes.set(xlabel="share of the trees' gain (%)")
