"""Times kernels as they run inside a large model, where each call finds its constants in memory.

A candidate is checked as usual. Its timed calls then take their constants from ever new places in a
pool that no cache holds. What they compute there means nothing, and is never looked at.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np

from measure.measurer import Measurer
from measure.running import RunService
from measure.testbench import Testbench
from measure.timing import seconds_for
from tensor_ir.byte_sizes import KIB, MIB
from tensor_ir.program import Program
from tensor_ir.rounding import round_up
from tensor_ir.targets.host_cpu import host_target
from tilewright_runtime.caching import Memo
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.loader import PACKED_SLOT, Frame, aligned_bytes

_POOL_OVER_L3, _MOST_POOL_BYTES = 8, 1024 * MIB
_PAGE_BYTES = 4 * KIB


class _Pool:
    """Hands out addresses in turn, and starts again when it gets to its end."""

    def __init__(self, size_bytes: int) -> None:
        self._memory, self._used = aligned_bytes(size_bytes), 0
        self._memory.view(np.float32).fill(0.5)
        self._start = self._memory.ctypes.data

    def next_address(self, size_bytes: int) -> int:
        size_bytes = round_up(size_bytes, _PAGE_BYTES) + _PAGE_BYTES
        if size_bytes > self._memory.size:
            raise MemoryError("its constants are larger than the pool")
        start = self._used if self._used + size_bytes <= self._memory.size else 0
        self._used = start + size_bytes
        return int(self._start + start)


_pools = Memo[_Pool](1)


class _ColdTestbench(Testbench):
    def check(self, binary: Binary) -> tuple[Callable[[], object], float]:
        call, _ = super().check(binary)
        table = cast("Frame", cast("partial[object]", call).args[0]).table
        size_bytes = min(_POOL_OVER_L3 * host_target().l3_bytes, _MOST_POOL_BYTES)
        pool = _pools.get(size_bytes, partial(_Pool, size_bytes))
        moved = [(PACKED_SLOT, binary.packed_bytes)]
        for slot, tensor in enumerate(self.timed.program.inputs):
            if tensor.constant and tensor.name not in binary.bind_inputs:
                moved.append((slot, tensor.size_bytes))

        def cold_call() -> object:
            for slot, own_bytes in moved:
                table[slot] = pool.next_address(own_bytes)
            return call()

        return cold_call, seconds_for(cold_call)


class ColdRunService(RunService):
    def new_testbench(self, program: Program) -> Testbench:
        return _ColdTestbench(program)


class ColdMeasurer(Measurer):
    """A measurer whose latencies are those with cold weights."""

    run_service = f"{__name__}:ColdRunService"
