"""This machine's GPU: the first one that CUDA_VISIBLE_DEVICES leaves visible."""

import functools

from tensor_ir.errors import TargetError
from tensor_ir.targets.gpu import GPU_PRESETS, GpuTarget
from tilewright_runtime.gpu.device import import_cupy

_WITHOUT_A_GPU = (
    f"Without a GPU, `lookup` still predicts a schedule and gives its CUDA source for "
    f"{', '.join(GPU_PRESETS)}"
)
# Values of cudaDeviceAttr. CUDA 13 took the clocks out of the device's properties.
_CLOCK_KHZ, _MEMORY_CLOCK_KHZ, _MEMORY_BUS_BITS = 13, 36, 37


@functools.cache
def host_gpu(device: int = 0) -> GpuTarget:
    """Describes one of this machine's GPUs, or raises TargetError with the reason why none is usable."""
    try:
        runtime = import_cupy().cuda.runtime
    except TargetError as error:
        raise TargetError(f"{error}. {_WITHOUT_A_GPU}") from error.__cause__
    try:
        found = runtime.getDeviceProperties(device)
        clock_khz, memory_khz, bus_bits = (
            runtime.deviceGetAttribute(attribute, device)
            for attribute in (_CLOCK_KHZ, _MEMORY_CLOCK_KHZ, _MEMORY_BUS_BITS)
        )
    except RuntimeError as error:
        raise TargetError(
            f"this machine has no usable NVIDIA GPU ({error}); check the driver with nvidia-smi, "
            f"and CUDA_VISIBLE_DEVICES. {_WITHOUT_A_GPU}"
        ) from None
    name, capability = found["name"].decode(), 10 * found["major"] + found["minor"]
    if capability < 75:
        raise TargetError(f"{name} is too old: Tilewright needs compute capability 7.5 or newer")
    return GpuTarget(
        name,
        capability,
        found["multiProcessorCount"],
        found["maxThreadsPerMultiProcessor"],
        found["sharedMemPerBlockOptin"],
        found["l2CacheSize"],
        clock_khz * 1000,
        max(memory_khz * 1000 * 2 * bus_bits // 8, 10**11),  # unified memory reports no clock
    )
