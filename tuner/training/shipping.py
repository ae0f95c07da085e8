"""Writes the files of a shipped model into a checkout."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from cost_model.prior import ANALYTICAL, describe_layer
from tensor_ir.targets.host_cpu import host_target
from tuner.exemplars import exemplars_file, file_name
from tuner.training.archive import Measured
from tuner.training.refreshing import Examples, extended

_FOLDER = Path("cost_model/pretrained")


def write_model(kind: str, examples: Sequence[Examples], measured: Sequence[Measured]) -> None:
    """Trains the shipped layer, and writes it with its description and each task's best schedule."""
    (layer,) = extended(ANALYTICAL, "pretrained", examples, host_target().cores).layers
    fastest = (
        (task, min(trials, key=lambda trial: trial.latency_s or math.inf))
        for task, trials in measured
    )
    winners = ((task, trial.schedule) for task, trial in fastest if trial.latency_s)
    trees, description, exemplars = _files(kind)
    _FOLDER.mkdir(exist_ok=True)
    trees.write_bytes(layer.ubjson)
    exemplars.write_bytes(exemplars_file(winners))
    description.write_text(
        json.dumps(describe_layer(layer, ANALYTICAL.assumptions), indent=2) + "\n"
    )
    print(f"{layer.trials:,} trials of {len(examples)} tasks gave {len(layer.ubjson):,} bytes")


def remove_model(kind: str) -> None:
    for path in _files(kind):
        path.unlink(missing_ok=True)


def _files(kind: str) -> tuple[Path, Path, Path]:
    return _FOLDER / f"{kind}.ubj", _FOLDER / f"{kind}.json", _FOLDER / file_name(kind)
