"""Tilewright tunes tensor kernels.

    import tilewright as tw

    kernel = tw.tune({"op": "matmul", "m": 512, "n": 512, "k": 512}, seconds=10)
    c = kernel(a, b)

This package is the public face: the Python API (`api`, `models`), `jit` (`jitting`), the REST client
(`client`), the command line (`cli`) and the `torch.compile` backend (`pytorch`). It may import all of
Tilewright's other packages, and none of those is public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilewright.shadowing import refuse_shadowed_packages

if TYPE_CHECKING:
    from tensor_ir.errors import (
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
    from tensor_ir.schedule import Schedule
    from tensor_ir.targets.cpu import Target
    from tensor_ir.targets.gpu import GpuTarget
    from tensor_ir.workload import Workload
    from tilewright.api import compile, lookup, tune, tune_parameters
    from tilewright.client import Client
    from tilewright.jitting.decorator import jit
    from tilewright.models import compile_model
    from tilewright.pytorch.report import torch_reports
    from tilewright.study import Study
    from tilewright_runtime.model import Model, load
    from tuner.kernels import Kernel
    from tuner.outcome import Progress
    from tuner.parameters.best import BestConfig

__version__ = "0.1.0"
__all__ = [
    "ArgumentError", "BestConfig", "Client", "DatabaseError", "GpuTarget", "InputError", "Kernel",
    "Model", "Progress", "Schedule", "ScheduleError", "ServerError", "Study", "Target", "TargetError",
    "TilewrightError", "TuningError", "Workload", "WorkloadError", "compile",
    "compile_model", "jit", "load", "lookup", "torch_reports", "tune", "tune_parameters",
]  # fmt: skip

# Names load on first use, so that `tilewright --help` does not wait for NumPy and LLVM.
_MODULES = {
    "BestConfig": "tuner.parameters.best",
    "Client": "tilewright.client",
    "GpuTarget": "tensor_ir.targets.gpu",
    "Kernel": "tuner.kernels",
    "Model": "tilewright_runtime.model",
    "Progress": "tuner.outcome",
    "Schedule": "tensor_ir.schedule",
    "Study": "tilewright.study",
    "Target": "tensor_ir.targets.cpu",
    "Workload": "tensor_ir.workload",
    "compile": "tilewright.api",
    "compile_model": "tilewright.models",
    "jit": "tilewright.jitting.decorator",
    "load": "tilewright_runtime.model",
    "lookup": "tilewright.api",
    "torch_reports": "tilewright.pytorch.report",
    "tune": "tilewright.api",
    "tune_parameters": "tilewright.api",
}
_MODULES |= {name: "tensor_ir.errors" for name in __all__ if name.endswith("Error")}
_MODULES |= dict.fromkeys(
    ("ArgumentError", "InputError", "TargetError", "TilewrightError", "TuningError"),
    "tilewright_runtime.errors",
)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    if not _MODULES[name].startswith(
        "tilewright_runtime"
    ):  # that works beside an application's db.py
        refuse_shadowed_packages()
    globals()[name] = value = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
