"""Holds what earlier trials taught about one kind of hardware, as layers of trees.

The first layer corrects the analytical estimate, and each later one corrects those before it. The
package ships a layer named "pretrained", and a database may add one named "local".
"""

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
from cost_model.boosting import Floats, Sample, minimise
from cost_model.conditions import USUAL_CONDITIONS, Conditions
from cost_model.features import FEATURE_LAYOUT
from cost_model.objective import ChoiceLoss
from cost_model.xgboost_import import import_xgboost
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.calibration import Calibration
from tilewright_runtime.caching import cached_property

if TYPE_CHECKING:
    import xgboost

_PARAMETERS = {
    "max_depth": 9,
    "eta": 0.06,
    "min_child_weight": 15,
    "subsample": 0.8,
    "colsample_bynode": 0.35,
    "max_bin": 64,
    "lambda": 10,
}
_LEAST_ROUNDS, _MOST_ROUNDS, _TRIALS_PER_ROUND = 30, 450, 60
_ID_DIGITS = 16

ASSUMPTIONS_FIELD = "footing"  # where a stored layer's description has `Prior.assumptions`
CALIBRATIONS_FIELD = "calibrations"  # where a shipped one has those of its hardware, by design
_SHIPPED = resources.files(__package__) / "pretrained"


class DamagedModelError(Exception):
    """A layer's bytes do not match their checksum, or XGBoost cannot load them."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer is one trained set of trees, kept as XGBoost's UBJSON with a checksum."""

    name: str  # "pretrained" or "local"
    ubjson: bytes
    sha256: str
    hardware: frozenset[str]  # the keys of the targets that its trials came from
    trials: int

    @cached_property
    def booster(self) -> xgboost.Booster:
        """Loads the trees, or raises DamagedModelError.

        XGBoost can crash on damaged bytes, so the checksum is tested before it sees any.
        """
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
    """A prior is the layers that a search or a lookup starts from. With none, it is the estimate."""

    layers: tuple[Layer, ...] = ()
    conditions: Conditions = USUAL_CONDITIONS  # that its features are worked out under

    @property
    def name(self) -> str:
        return self.layers[-1].name if self.layers else "analytical"

    @property
    def id(self) -> str | None:
        """Gives the start of the top layer's checksum, or None if there is no layer."""
        return self.layers[-1].sha256[:_ID_DIGITS] if self.layers else None

    @property
    def assumptions(self) -> str:
        """Names what a layer on top of this prior relies on: features, generator and lower layer.

        It is stored with that layer, which is out of date once this text has changed.
        """
        return (
            f"features {FEATURE_LAYOUT}, generator {GENERATOR_VERSION}, on {self.id or 'nothing'}"
        )

    def knows(self, target_key: str) -> bool:
        """Says whether any layer has learned from trials on this hardware."""
        return any(target_key in layer.hardware for layer in self.layers)

    def errors(self, values: NDArray[np.float32]) -> Floats:
        """Predicts, for each row of features, the logarithm of the latency over the estimate."""
        errors = np.zeros(len(values))
        for layer in self.layers:
            errors += layer.booster.inplace_predict(values)
        return errors

    def extended(
        self, name: str, samples: Sequence[Sample], hardware: frozenset[str], threads: int = 1
    ) -> Prior:
        """Gives this prior with one more layer, which learns what it gets wrong on the samples."""
        values = np.concatenate([sample.values for sample in samples])
        rounds = min(max(len(values) // _TRIALS_PER_ROUND, _LEAST_ROUNDS), _MOST_ROUNDS)
        loss = ChoiceLoss(samples, self.errors(values))
        booster = minimise(values, loss, _PARAMETERS | {"nthread": threads}, rounds)
        ubjson = bytes(booster.save_raw("ubj"))
        layer = Layer(name, ubjson, hashlib.sha256(ubjson).hexdigest(), hardware, len(values))
        return Prior((*self.layers, layer))


ANALYTICAL = Prior()


def describe_layer(layer: Layer, assumptions: str) -> dict[str, Any]:
    """Gives the JSON that is stored beside a layer's bytes. `assumptions` are the prior's below it."""
    hardware = sorted(layer.hardware)
    return {
        ASSUMPTIONS_FIELD: assumptions,
        "sha256": layer.sha256,
        "hardware": hardware,
        "trials": layer.trials,
    }


def layer_from(name: str, ubjson: bytes, description: dict[str, Any]) -> Layer:
    """Rebuilds a layer from its bytes and what `describe_layer` gave."""
    hardware = frozenset(description["hardware"])
    return Layer(name, ubjson, description["sha256"], hardware, description["trials"])


@functools.cache
def shipped_prior(kind: str) -> Prior:
    """Gives the package's model for a kind of hardware, or `ANALYTICAL` if none is up to date."""
    description = _shipped_description(kind)
    if description.get(ASSUMPTIONS_FIELD) != ANALYTICAL.assumptions:
        return ANALYTICAL
    return Prior((layer_from("pretrained", (_SHIPPED / f"{kind}.ubj").read_bytes(), description),))


def shipped_calibration(target: BaseTarget) -> Calibration | None:
    """Gives the calibration with which the package's model learned from hardware of this design."""
    known = _shipped_description(target.kind).get(CALIBRATIONS_FIELD, {}).get(target.design)
    return Calibration.from_json(known) if known else None


@functools.cache
def _shipped_description(kind: str) -> dict[str, Any]:
    file = _SHIPPED / f"{kind}.json"
    return dict(json.loads(file.read_text())) if file.is_file() else {}
