"""Writes the files of a shipped model into a checkout."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from cost_model.prior import ANALYTICAL, CALIBRATIONS_FIELD, describe_layer
from tensor_ir.targets.host_cpu import host_target
from tuner.backends import BACKENDS
from tuner.exemplars import Winner, file_name
from tuner.training.archive import Measured
from tuner.training.refreshing import Examples, extended

_FOLDER = Path("cost_model/pretrained")
_SLOWEST_WINNER = 1.1  # times the latency of its task's best


def write_model(kind: str, examples: Sequence[Examples], measured: Sequence[Measured]) -> None:
    """Trains the shipped layer, and writes it with its description and each task's best schedule."""
    (layer,) = extended(ANALYTICAL, "pretrained", examples, host_target().cores).layers
    winners = [winner for one in measured for winner in _winners(one)]
    trees, description, exemplars = _files(kind)
    _FOLDER.mkdir(exist_ok=True)
    trees.write_bytes(layer.ubjson)
    exemplars.write_bytes(BACKENDS[kind].exemplars_file(winners))
    described = describe_layer(layer, ANALYTICAL.assumptions) | {
        CALIBRATIONS_FIELD: _calibrations(measured)
    }
    description.write_text(json.dumps(described, indent=2) + "\n")
    print(f"{layer.trials:,} trials of {len(examples)} tasks gave {len(layer.ubjson):,} bytes")


def _calibrations(measured: Sequence[Measured]) -> dict[str, object]:
    """Gives a calibration for each design: of those with the most threads, the least disturbed."""
    found = {(one.task.target.design, c) for one in measured if (c := one.conditions.calibration)}
    ranked = sorted(found, key=lambda pair: (pair[0], pair[1].threads, pair[1].multiply_adds))
    return {design: calibration.to_json() for design, calibration in ranked}


def _winners(measured: Measured) -> Iterator[Winner]:
    """Yields a task's fastest schedule under each list of rewrites, if that is near the fastest of all."""
    ran = sorted((t for t in measured.trials if t.latency_s), key=lambda t: t.latency_s or math.inf)
    seen = set()
    for trial in ran:
        is_near = (trial.latency_s or 0) <= _SLOWEST_WINNER * (ran[0].latency_s or 0)
        if is_near and trial.schedule.rewrites not in seen:
            seen.add(trial.schedule.rewrites)
            yield Winner(measured.task, trial.schedule, measured.conditions)


def remove_model(kind: str) -> None:
    for path in _files(kind):
        path.unlink(missing_ok=True)


def _files(kind: str) -> tuple[Path, Path, Path]:
    return _FOLDER / f"{kind}.ubj", _FOLDER / f"{kind}.json", _FOLDER / file_name(kind)
