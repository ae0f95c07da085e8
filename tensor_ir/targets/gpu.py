"""GPU targets, and the facts that all NVIDIA devices share."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

from tensor_ir.byte_sizes import KIB, MIB, format_bytes
from tensor_ir.canonical import digest
from tensor_ir.errors import TargetError, shown
from tensor_ir.fields import record, whole_number
from tensor_ir.rounding import round_up
from tensor_ir.targets.base import BaseTarget
from tilewright_runtime.caching import cached_property

WARP_THREADS = 32
MAX_BLOCK_THREADS = 1024
MAX_BLOCKS = 2**31 - 1
ACCESS_BYTES = 16  # the widest load or store of one thread
BANK_ROW_BYTES = 128  # shared memory serves 32 banks of 4 bytes at once

_REGISTERS = 65536  # of a multiprocessor
_THREAD_REGISTERS = 255
_REGISTER_UNIT = 8  # a thread's registers are allotted in multiples of this
_SCHEDULERS = 4  # of a multiprocessor
_THREADS_PER_BLOCK_SLOT = 64  # 2,048 resident threads come with room for 32 blocks
_AMPERE = 80  # as a compute capability
_RESERVED_SHARED_BYTES = KIB  # the driver's own, in each block
_RANGES = {
    "capability": (75, 999),
    "multiprocessors": (1, 2**16),
    "resident_threads": (MAX_BLOCK_THREADS, 2**16),
    "shared_bytes": (16 * KIB, 16 * MIB),
    "l2_bytes": (KIB, 2**40),
    "clock_hz": (10**6, 10**11),
    "memory_bytes_per_s": (10**6, 10**15),
}


@dataclass(frozen=True)
class GpuTarget(BaseTarget):
    """An NVIDIA device, described by the limits that a kernel must keep and by its nominal speeds."""

    name: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    resident_threads: int  # on one multiprocessor
    shared_bytes: int  # the most that one block may have
    l2_bytes: int
    clock_hz: int  # these two are nominal, not measured
    memory_bytes_per_s: int

    kind: ClassVar[str] = "cuda"
    threads = 1  # of the host, which only launches

    @cached_property
    def key(self) -> str:
        return digest(asdict(self))

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    @property
    def isa(self) -> str:
        return self.architecture

    @property
    def coordinates(self) -> list[float]:
        return [math.log2(self.multiprocessors), math.log2(self.shared_bytes)]

    @property
    def last_cache_bytes(self) -> int:
        return self.l2_bytes

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has tensor cores with the `mma.sync` shapes that the generator uses."""
        return self.capability >= _AMPERE

    def register_limit(self, block_threads: int) -> int:
        """Gives the most registers that each thread of such a block can have.

        Warps are dealt out to the schedulers, and each scheduler has its own share of the registers.
        """
        rounded = round_up(block_threads, _SCHEDULERS * WARP_THREADS)
        return min(_THREAD_REGISTERS, _REGISTERS // rounded // _REGISTER_UNIT * _REGISTER_UNIT)

    def resident_blocks(self, block_threads: int, registers: int, shared_bytes: int) -> int:
        """Gives how many such blocks fit on one multiprocessor at once."""
        warp_registers = round_up(max(registers, 1), _REGISTER_UNIT) * WARP_THREADS
        warps = _REGISTERS // _SCHEDULERS // warp_registers * _SCHEDULERS
        return min(
            self.resident_threads // _THREADS_PER_BLOCK_SLOT,
            min(self.resident_threads, warps * WARP_THREADS) // block_threads,
            (self.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES),
        )

    def runs_on(self, device: GpuTarget) -> bool:
        return self.capability == device.capability and self.shared_bytes <= device.shared_bytes

    def measured_on(self, hardware: GpuTarget) -> GpuTarget | None:
        """A preset names a product, whose boards differ, so timings go under the board that took them."""
        product = self.name.removeprefix("cuda:").replace("rtx", "")
        is_product = product in hardware.name.lower().replace("-", " ").split()
        return hardware if self == hardware or (self.name in GPU_PRESETS and is_product) else None

    def __str__(self) -> str:
        return f"{self.name} ({self.architecture})"

    def facts(self) -> dict[str, str]:
        return {
            "processor": f"{self.architecture}, {self.multiprocessors} multiprocessors of "
            f"{self.resident_threads} threads, {self.clock_hz / 1e9:.2f} GHz",
            "memory": f"{format_bytes(self.shared_bytes)} shared in a block, L2 "
            f"{format_bytes(self.l2_bytes)}, nominally {self.memory_bytes_per_s / _GB:.0f} GB/s",
        }

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "id": self.key, **asdict(self)}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> GpuTarget:
        required = [field.name for field in fields(GpuTarget)]
        record("the target", value, required, ["kind", "id"], TargetError)
        if not isinstance(value["name"], str) or not re.fullmatch(r"[ -~]{1,200}", value["name"]):
            raise TargetError(f"the target's name cannot be {shown(value['name'])}")
        numbers = {
            key: whole_number(key, value[key], least, most, TargetError)
            for key, (least, most) in _RANGES.items()
        }
        return cls(value["name"], **numbers)


_MHZ, _GB = 10**6, 10**9
GPU_PRESETS = {
    target.name: target
    for target in (  # the A100 and H100 are the SXM boards with 80 GB
        GpuTarget("cuda:a100", 80, 108, 2048, 163 * KIB, 40 * MIB, 1410 * _MHZ, 2039 * _GB),
        GpuTarget("cuda:h100", 90, 132, 2048, 227 * KIB, 50 * MIB, 1980 * _MHZ, 3350 * _GB),
        GpuTarget("cuda:l4", 89, 58, 1536, 99 * KIB, 48 * MIB, 2040 * _MHZ, 300 * _GB),
        GpuTarget("cuda:rtx4090", 89, 128, 1536, 99 * KIB, 72 * MIB, 2520 * _MHZ, 1008 * _GB),
    )
}
