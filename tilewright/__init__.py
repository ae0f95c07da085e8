"""Tilewright tunes tensor kernels.

import tilewright as tw

kernel = tw.tune({"op": "matmul", "m": 512, "n": 512, "k": 512}, seconds=10)
c = kernel(a, b)
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilewright.shadowing import refuse_shadowed_packages

if TYPE_CHECKING:
    from search_space.errors import (
        ArgumentError,
        DatabaseError,
        InputError,
        ScheduleError,
        ServerError,
        TargetError,
        TilewrightError,
        TuningError,
        WorkloadError,
    )
    from search_space.gpu.target import GpuTarget
    from search_space.schedule import Schedule
    from search_space.target import Target
    from search_space.workload import Workload
    from tilewright.api import compile, lookup, tune, tune_parameters
    from tilewright.client import Client
    from tilewright.pytorch.report import torch_reports
    from tilewright.study import Study
    from tuner.kernels import Kernel
    from tuner.outcome import Progress
    from tuner.parameters.best import BestConfig

__version__ = "0.1.0"
__all__ = [
    "ArgumentError", "BestConfig", "Client", "DatabaseError", "GpuTarget", "InputError", "Kernel",
    "Progress", "Schedule", "ScheduleError", "ServerError", "Study", "Target", "TargetError",
    "TilewrightError", "TuningError", "Workload", "WorkloadError", "compile", "lookup",
    "torch_reports", "tune", "tune_parameters",
]  # fmt: skip

# Names load on first use, so that `tilewright --help` does not wait for NumPy and LLVM.
_MODULES = {
    "BestConfig": "tuner.parameters.best",
    "Client": "tilewright.client",
    "GpuTarget": "search_space.gpu.target",
    "Kernel": "tuner.kernels",
    "Progress": "tuner.outcome",
    "Schedule": "search_space.schedule",
    "Study": "tilewright.study",
    "Target": "search_space.target",
    "Workload": "search_space.workload",
    "compile": "tilewright.api",
    "lookup": "tilewright.api",
    "torch_reports": "tilewright.pytorch.report",
    "tune": "tilewright.api",
    "tune_parameters": "tilewright.api",
} | {name: "search_space.errors" for name in __all__ if name.endswith("Error")}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    refuse_shadowed_packages()
    globals()[name] = value = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
