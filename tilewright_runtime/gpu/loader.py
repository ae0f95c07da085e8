"""Loads a compiled kernel onto the current GPU and starts it. Measuring and `Kernel` share this."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright_runtime.gpu.binary import GpuBinary, Launch
from tilewright_runtime.gpu.device import import_cupy

_DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel has to ask the driver for more shared memory than this


class GpuExecutable:
    """An executable is a `GpuBinary` that has been loaded onto the current device.

    Its methods queue launches on a stream and do not wait for them. They take a table with the
    device address of each input, each output, the packed data and the scratch, in that order.
    """

    def __init__(self, binary: GpuBinary) -> None:
        cuda = import_cupy().cuda
        self.binary, self._module = binary, cuda.function.Module()
        self._module.load(binary.code)
        self._functions = {}
        for launch in binary.bind + binary.run:
            function = self._functions[launch.name] = self._module.get_function(launch.name)
            if launch.shared_bytes > _DEFAULT_SHARED_BYTES:
                limit = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(function.ptr, limit, launch.shared_bytes)

    def bind(self, table: Sequence[int], stream: Any) -> None:
        self._start(self.binary.bind, table, stream)

    def run(self, table: Sequence[int], stream: Any) -> None:
        self._start(self.binary.run, table, stream)

    def _start(self, launches: Sequence[Launch], table: Sequence[int], stream: Any) -> None:
        for name, blocks, threads, shared_bytes, arguments in launches:
            pointers = tuple([np.uint64(table[slot] + offset) for slot, offset in arguments])
            self._functions[name]((blocks,), (threads,), pointers, shared_bytes, stream)
