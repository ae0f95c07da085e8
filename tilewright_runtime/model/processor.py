"""Checks that this machine can run a saved model's code, before any of it is loaded."""

import sys

from llvmlite import binding

from tilewright_runtime.errors import TargetError
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.machine import host_architecture
from tilewright_runtime.model.manifest import Processor

# Every processor of an architecture has one of these, even where LLVM cannot list its features.
_BASELINE_FEATURES = frozenset({"sse2", "neon"})


def require_processor(wanted: Processor, what: str) -> None:
    """Raises TargetError about `what` unless code that was compiled for `wanted` runs here."""
    way_out = "compile the model again on this machine"
    architecture = host_architecture()
    if (wanted.system, wanted.architecture) != (sys.platform, architecture):
        raise TargetError(
            f"{what} was compiled for {wanted.system} on {wanted.architecture}, and this is "
            f"{sys.platform} on {architecture}; {way_out}"
        )
    present = _host_features()
    if missing := [feature for feature in wanted.features if feature not in present]:
        raise TargetError(
            f"{what} was compiled for {wanted.name}, and uses instructions that this processor "
            f"lacks ({', '.join(missing)}); {way_out}, or for a target that both can run"
        )


def require_gpu(wanted: Processor, what: str) -> None:
    """Raises TargetError about `what` unless the current GPU runs code that was compiled for `wanted`."""
    origin = f"{what} was compiled for the GPU {wanted.name} ({wanted.architecture})"
    way_out = "compile the model again on this machine"
    try:
        runtime = import_cupy().cuda.runtime
        found = runtime.getDeviceProperties(runtime.getDevice())
    except TargetError as error:
        raise TargetError(f"{origin}, and {error}") from error.__cause__
    except RuntimeError as error:
        raise TargetError(
            f"{origin}, and this machine has no usable NVIDIA GPU ({error}); check the driver with "
            f"nvidia-smi, or {way_out}"
        ) from None
    if (architecture := f"sm_{found['major']}{found['minor']}") != wanted.architecture:
        raise TargetError(
            f"{origin}, and this is {found['name'].decode()} ({architecture}); {way_out}"
        )


def _host_features() -> frozenset[str]:
    try:
        reported = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system
        reported = {}
    return _BASELINE_FEATURES | {feature for feature, is_present in reported.items() if is_present}
