"""Allocates device memory that belongs to no stream, and copies between any two places."""

from typing import Any

from tilewright_runtime.errors import TuningError
from tilewright_runtime.gpu.device import import_cupy

# Large buffers start at multiples of this, as `cudaMalloc`'s do, so that no row straddles more
# cache lines than it did when its kernel was tuned.
BUFFER_ALIGNMENT_BYTES = 256
FAULT_BYTES = 4  # of the int32 at `GpuBinary.fault_offset`


def aligned(size_bytes: int) -> int:
    """Rounds a buffer's size up, so that another may follow it."""
    return size_bytes + -size_bytes % BUFFER_ALIGNMENT_BYTES


def allocate(size_bytes: int, what: str) -> Any:
    """Allocates on the current device, and gives an owner whose `ptr` is the address.

    The memory comes from no pool, so any stream may use it: freeing it waits for the device.
    """
    cuda = import_cupy().cuda
    free_bytes, _ = cuda.runtime.memGetInfo()
    if size_bytes > free_bytes:
        raise TuningError(
            f"{size_bytes:,} bytes of GPU memory are needed for {what}, and {free_bytes:,} are free"
        )
    return cuda.Memory(size_bytes)


def queue_copy(runtime: Any, destination: int, source: int, size_bytes: int, stream: int) -> None:
    """Queues a copy on a stream. Either address may be the host's."""
    if size_bytes:  # an empty allocation has no address
        runtime.memcpyAsync(destination, source, size_bytes, runtime.memcpyDefault, stream)


def copy_now(runtime: Any, destination: int, source: int, size_bytes: int, stream: int) -> None:
    """Copies after a stream's work, and waits for that."""
    queue_copy(runtime, destination, source, size_bytes, stream)
    runtime.streamSynchronize(stream)
