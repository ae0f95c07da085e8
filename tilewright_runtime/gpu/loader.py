"""Loads a compiled kernel onto the current GPU and starts it. Measuring, `Kernel` and models share this."""

import ctypes
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright_runtime.gpu.binary import GpuBinary, Launch
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.sizes import Point

_DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel has to ask the driver for more shared memory than this
_POINTER_BYTES = 8


class _Parameters:
    """The parameters of one launch, as the driver takes them: an array of pointers to their values.

    The driver copies the values when it queues or captures the launch, so they may be filled again then.
    """

    def __init__(self, launch: Launch) -> None:
        self._arguments, count = launch.arguments, len(launch.arguments)
        self._values = (ctypes.c_uint64 * count)()
        self._pack_into = struct.Struct(f"{count}Q").pack_into
        first = ctypes.addressof(self._values)
        places = [first + number * _POINTER_BYTES for number in range(count)]
        self._places = (ctypes.c_void_p * len(places))(*places)
        self.address = ctypes.addressof(self._places)

    def fill(self, table: Sequence[int]) -> None:
        """Makes the values from a table of addresses. No other code does."""
        self._pack_into(self._values, 0, *[table[slot] + at for slot, at in self._arguments])


class Launcher(threading.local):
    """A launcher starts a list of kernels, one after another.

    Each thread gets parameters of its own, since the driver reads them without the GIL.
    """

    def __init__(self, launches: Sequence[Launch], functions: Mapping[str, Any]) -> None:
        self._launch_kernel = import_cupy().cuda.driver.launchKernel
        self._prepared = [
            (functions[one.name].ptr, one.blocks, one.threads, one.shared_bytes, _Parameters(one))
            for one in launches
        ]

    def start(self, table: Sequence[int], stream: int) -> None:
        """Queues the kernels on the stream that has this handle. Their device must be current."""
        launch_kernel = self._launch_kernel
        for function, blocks, threads, shared_bytes, parameters in self._prepared:
            parameters.fill(table)
            launch_kernel(
                function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters.address, 0
            )


class GpuExecutable:
    """An executable is a `GpuBinary` that has been loaded onto the current device.

    Its launchers queue work on a stream and do not wait for it. They take a table with the device
    address of each input and each output, the value of each dim, and the addresses of the packed data and
    the scratch, in that order.
    """

    def __init__(self, binary: GpuBinary) -> None:
        cuda = import_cupy().cuda
        self.binary, self._module = binary, cuda.function.Module()
        self._module.load(binary.code)
        self._functions = functions = dict[str, Any]()
        for launch in binary.launches:
            function = functions[launch.name] = self._module.get_function(launch.name)
            if launch.shared_bytes > _DEFAULT_SHARED_BYTES:
                limit = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(function.ptr, limit, launch.shared_bytes)
        self.binding = Launcher(binary.bind, functions)
        self.running = Launcher(binary.run, functions)

    def running_at(self, point: Point) -> Launcher:
        """Gives what replaces `running` in a call with these run-time sizes."""
        return Launcher(self.binary.sizing.at(point, self.binary.run), self._functions)

    def bind(self, table: Sequence[int], stream: Any) -> None:
        """Queues the launches that fill the packed data, on a CuPy stream."""
        self.binding.start(table, stream.ptr)

    def run(self, table: Sequence[int], stream: Any) -> None:
        """Queues the launches that compute the outputs, on a CuPy stream."""
        self.running.start(table, stream.ptr)
