"""GPU targets: an NVIDIA device, described by what bounds a kernel and what ranks it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

from tensor_ir.canonical import digest
from tensor_ir.errors import TargetError, shown
from tensor_ir.fields import record, whole_number
from tensor_ir.rounding import ceil_div, round_up
from tensor_ir.targets.cpu import KIB, MIB
from tilewright_runtime.caching import cached_property

WARP_THREADS = 32
MAX_BLOCK_THREADS = 1024
MAX_BLOCKS = 2**31 - 1
ACCESS_BYTES = 16  # the widest load or store of one thread
BANK_ROW_BYTES = 128  # shared memory serves 32 banks of 4 bytes at once

_REGISTERS, _THREAD_REGISTERS = 65536, 255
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
class GpuTarget:
    name: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    resident_threads: int  # on one multiprocessor
    shared_bytes: int  # the most that one block may have
    l2_bytes: int
    clock_hz: int  # these two are nominal, not measured
    memory_bytes_per_s: int

    kind: ClassVar[str] = "cuda"
    threads: ClassVar[int] = 1  # of the host, which only launches

    @cached_property
    def key(self) -> str:
        return digest(asdict(self))

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_tensor_cores(self) -> bool:
        """Those that the generator can use."""
        return self.capability >= 80

    def register_limit(self, block_threads: int) -> int:
        """For each thread. Warps are dealt out to four schedulers, each with its own registers."""
        rounded = ceil_div(block_threads, 4 * WARP_THREADS) * 4 * WARP_THREADS
        return min(_THREAD_REGISTERS, _REGISTERS // rounded // 8 * 8)

    def resident_blocks(self, block_threads: int, registers: int, shared_bytes: int) -> int:
        """How many blocks fit on one multiprocessor at once."""
        warps = _REGISTERS // 4 // (round_up(max(registers, 1), 8) * WARP_THREADS) * 4
        return min(
            self.resident_threads // 64,
            min(self.resident_threads, warps * WARP_THREADS) // block_threads,
            (self.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES),
        )

    def runs_on(self, device: GpuTarget) -> bool:
        return self.capability == device.capability and self.shared_bytes <= device.shared_bytes

    def with_threads(self, threads: object) -> GpuTarget:
        if threads is not None:
            raise TargetError(f"threads is for CPU targets; leave it out for {self.name}")
        return self

    def __str__(self) -> str:
        return f"{self.name} ({self.architecture})"

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "id": self.key, **asdict(self)}

    @staticmethod
    def from_json(value: Mapping[str, Any]) -> GpuTarget:
        required = [field.name for field in fields(GpuTarget)]
        record("the target", value, required, ["kind", "id"], TargetError)
        if not isinstance(value["name"], str) or not re.fullmatch(r"[ -~]{1,200}", value["name"]):
            raise TargetError(f"the target's name cannot be {shown(value['name'])}")
        numbers = {
            key: whole_number(key, value[key], least, most, TargetError)
            for key, (least, most) in _RANGES.items()
        }
        return GpuTarget(value["name"], **numbers)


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
