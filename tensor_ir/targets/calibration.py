"""A calibration: the measured speeds of a processor, which its description alone does not tell."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tensor_ir.errors import TargetError, shown
from tensor_ir.fields import record

_DIGITS = 3  # that are kept of a figure; no measurement is better


class Calibration(NamedTuple):
    """What each thread gets done in a cycle while all of a target's threads work."""

    threads: float  # that worked
    cycles_per_s: float
    multiply_adds: float  # of the widest vectors
    l1_bytes: float  # these four are read from a level
    l2_bytes: float
    l3_bytes: float
    memory_bytes: float
    streamed_bytes: float  # written past the caches
    barrier_cycles: float  # to start the threads of a parallel loop, and to wait for them

    def to_json(self) -> dict[str, float]:
        return {name: float(f"{value:.{_DIGITS}g}") for name, value in self._asdict().items()}

    @staticmethod
    def from_json(value: Any) -> Calibration:
        """Reads what `to_json` gave, and raises TargetError for anything else."""
        for name, figure in record(
            "a calibration", value, Calibration._fields, [], TargetError
        ).items():
            if type(figure) not in (int, float) or not 0 < figure < math.inf:
                raise TargetError(f"a calibration's {name} must be above 0, not {shown(figure)}")
        return Calibration(**value)
