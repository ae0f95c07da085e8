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


class OnDevice:
    """A context in which a device is the calling thread's current one.

    It selects the device even if that is current already, since a new thread has no CUDA context
    until then, and the driver launches nothing without one.
    """

    __slots__ = ("_device", "_previous", "_runtime")

    def __init__(self, runtime: Any, device: int) -> None:
        """`runtime` is `cupy.cuda.runtime`, which takes too long to look up on each call."""
        self._runtime, self._device = runtime, device

    def __enter__(self) -> None:
        self._previous = self._runtime.getDevice()
        self._runtime.setDevice(self._device)

    def __exit__(self, *_: object) -> None:
        if self._previous != self._device:
            self._runtime.setDevice(self._previous)
