"""What earlier trials taught about one kind of hardware: layers of trees, each on top of the last."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from codegen import GENERATOR_VERSION
from cost_model.boosting import Floats, Sample, fit
from cost_model.features import FEATURE_LAYOUT
from cost_model.xgboost_import import import_xgboost
from tilewright_runtime.caching import cached_property

if TYPE_CHECKING:
    import xgboost

_PARAMETERS = {
    "max_depth": 8,
    "eta": 0.06,
    "min_child_weight": 25,
    "subsample": 0.8,
    "colsample_bynode": 0.35,
    "max_bin": 64,
    "lambda": 10,
}
_FOCUS = 0.6  # less than within a run: a lookup has no trials to save it from a very slow pick
_LEAST_ROUNDS, _MOST_ROUNDS, _TRIALS_PER_ROUND = 30, 400, 60


class DamagedModelError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Layer:
    """UBJSON, with its checksum: XGBoost can crash on damaged bytes, so it never gets any."""

    name: str  # "pretrained" or "local"
    ubjson: bytes
    sha256: str
    hardware: frozenset[str]  # the keys of the targets that its trials came from
    trials: int

    @cached_property
    def booster(self) -> xgboost.Booster:
        library = import_xgboost()
        if hashlib.sha256(self.ubjson).hexdigest() != self.sha256:
            raise DamagedModelError("its checksum is wrong")
        try:
            booster: xgboost.Booster = library.Booster(
                {"nthread": 1}, model_file=bytearray(self.ubjson)
            )
        except library.core.XGBoostError as error:
            raise DamagedModelError(str(error).splitlines()[0]) from None
        return booster


@dataclass(frozen=True, eq=False)
class Prior:
    layers: tuple[Layer, ...] = ()

    @property
    def name(self) -> str:
        return self.layers[-1].name if self.layers else "analytical"

    @property
    def id(self) -> str | None:
        return self.layers[-1].sha256[:16] if self.layers else None

    @property
    def footing(self) -> str:
        """What a layer on top of this one assumes. If that changes, the layer is out of date."""
        return (
            f"features {FEATURE_LAYOUT}, generator {GENERATOR_VERSION}, on {self.id or 'nothing'}"
        )

    def knows(self, target_key: str) -> bool:
        return any(target_key in layer.hardware for layer in self.layers)

    def errors(self, values: NDArray[np.float32]) -> Floats:
        """For each row of features, the logarithm of the latency over the estimate."""
        errors = np.zeros(len(values))
        for layer in self.layers:
            errors += layer.booster.inplace_predict(values)
        return errors

    def extended(
        self, name: str, samples: Sequence[Sample], hardware: frozenset[str], threads: int = 1
    ) -> Prior:
        """With one more layer, which learns what this prior gets wrong on the samples.

        Only the order within a task counts, so each task's labels are centred. That also takes out
        how busy the machine was that day. The centre depends on which candidates a task happened to
        try, so a quick first fit finds it.
        """
        values = np.concatenate([sample.values for sample in samples])
        weights = np.concatenate([sample.weights(_FOCUS) for sample in samples])
        tasks = np.repeat(np.arange(len(samples)), [len(sample.values) for sample in samples])
        left = np.concatenate([sample.errors for sample in samples]) - self.errors(values)

        def centred(explained: Floats | float) -> Floats:
            centres = np.bincount(tasks, weights * (left - explained)) / np.bincount(tasks, weights)
            return np.asarray(left - centres[tasks])

        parameters = _PARAMETERS | {"nthread": threads}
        rounds = min(max(len(values) // _TRIALS_PER_ROUND, _LEAST_ROUNDS), _MOST_ROUNDS)
        rough = fit(values, centred(0), weights, parameters | {"eta": 0.25}, rounds // 5)
        booster = fit(values, centred(rough.inplace_predict(values)), weights, parameters, rounds)
        ubjson = bytes(booster.save_raw("ubj"))
        layer = Layer(name, ubjson, hashlib.sha256(ubjson).hexdigest(), hardware, len(values))
        return Prior((*self.layers, layer))


ANALYTICAL = Prior()


def describe_layer(layer: Layer, footing: str) -> dict[str, Any]:
    """What is kept beside a layer's bytes."""
    hardware = sorted(layer.hardware)
    return {
        "footing": footing,
        "sha256": layer.sha256,
        "hardware": hardware,
        "trials": layer.trials,
    }


def layer_from(name: str, ubjson: bytes, description: dict[str, Any]) -> Layer:
    hardware = frozenset(description["hardware"])
    return Layer(name, ubjson, description["sha256"], hardware, description["trials"])


@functools.cache
def shipped_prior(kind: str) -> Prior:
    """The model in the package, where there is one for this kind of hardware and this release."""
    folder = resources.files(__package__) / "pretrained"
    if not (folder / f"{kind}.json").is_file():
        return ANALYTICAL
    description = json.loads((folder / f"{kind}.json").read_text())
    if description["footing"] != ANALYTICAL.footing:
        return ANALYTICAL
    return Prior((layer_from("pretrained", (folder / f"{kind}.ubj").read_bytes(), description),))
