"""Reaches NVIDIA devices through CuPy, which is optional and so is imported late."""

import importlib
from typing import Any

from tilewright_runtime.errors import TargetError

INSTALL_HINT = "pip install 'tilewright[cuda13]' (or [cuda12], to match the driver)"


def import_cupy() -> Any:
    """Gives the `cupy` module, or raises TargetError with the command that installs it."""
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        cause = "CuPy is not installed" if error.name == "cupy" else "CuPy does not load"
        raise TargetError(f"this machine's GPU cannot be used: {cause}; {INSTALL_HINT}") from error


def gpu_id() -> str:
    """Names the first visible GPU, the same in every process whichever devices each one sees."""
    return str(import_cupy().cuda.runtime.deviceGetPCIBusId(0)).replace(":", "-").replace(".", "-")
