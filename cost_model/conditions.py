"""The conditions under which a kernel runs. They bear on its speed, but are no part of its plan."""

from typing import NamedTuple

from tensor_ir.targets.calibration import Calibration


class Conditions(NamedTuple):
    """By default the hardware is only described, and each call finds its tensors in the caches."""

    calibration: Calibration | None = None
    # Whether constants come from memory on each call, as they do in a model that outgrows the caches.
    has_cold_weights: bool = False


USUAL_CONDITIONS = Conditions()
