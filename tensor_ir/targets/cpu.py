"""CPU targets: a processor, and how many of its cores a kernel may use."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from tensor_ir import limits
from tensor_ir.byte_sizes import KIB, MIB, format_bytes
from tensor_ir.canonical import digest
from tensor_ir.errors import TargetError, shown
from tensor_ir.fields import choice, listed, record, whole_number
from tensor_ir.instructions.table import CPU_INSTRUCTIONS
from tensor_ir.targets.base import BaseTarget
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

CACHE_LINE_BYTES = 64
ARCHITECTURES = ("x86_64", "aarch64")

# The instruction sets that generated code may use. Listing only these keeps a target's key the
# same when LLVM or the operating system learns to report some unrelated feature.
FEATURES = {
    "x86_64": (
        "sse2", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi2", "avxvnni",
        "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512vnni", "avx512bf16",
    ),
    "aarch64": ("neon", "fullfp16", "dotprod", "i8mm", "bf16"),
}  # fmt: skip
# Keys were released without these, and a processor's name implies them. So its results keep their key.
_NOT_IN_KEYS = ("i8mm", "bf16")


@dataclass(frozen=True)
class Target(BaseTarget):
    """A processor, described by its instruction sets and caches, and a number of threads."""

    name: str  # the processor's model name, or the preset's
    architecture: str
    cpu: str  # LLVM's name for the microarchitecture
    features: tuple[str, ...]
    l1_bytes: int  # data cache of one core
    l2_bytes: int
    l3_bytes: int  # shared by the cores
    cores: int  # usable by this process
    threads: int

    kind: ClassVar[str] = "cpu"

    @cached_property
    def key(self) -> str:
        """A digest of the hardware. It leaves out the cores, which differ between containers."""
        hardware = self._fields()
        del hardware["cores"], hardware["threads"]
        hardware["features"] = tuple(f for f in self.features if f not in _NOT_IN_KEYS)
        return digest(hardware)

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @cached_property
    def vector_registers(self) -> int:
        return 32 if self.architecture == "aarch64" or "avx512f" in self.features else 16

    @cached_property
    def has_masks(self) -> bool:
        """Whether a masked load or store costs no more than a plain one."""
        return "avx512vl" in self.features

    @cached_property
    def instructions(self) -> tuple[str, ...]:
        """The names of the instructions for dot products that it has at the full width of its vectors."""
        listed = CPU_INSTRUCTIONS.items()
        return tuple(name for name, i in listed if i.is_native(self.features, self.vector_bytes))

    @property
    def isa(self) -> str:
        names = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "neon": "NEON"}
        return next((name for key, name in names.items() if key in self.features), "SSE")

    @property
    def design(self) -> str:
        return self.cpu

    @property
    def coordinates(self) -> list[float]:
        return [math.log2(n) for n in (self.threads, self.vector_bytes, self.vector_registers)]

    @property
    def last_cache_bytes(self) -> int:
        return self.l3_bytes

    def lanes(self, dtype: str) -> int:
        """Gives how many elements of `dtype` one vector register holds."""
        return self.vector_bytes // DTYPE_BYTES[dtype]

    def runs_on(self, machine: Target) -> bool:
        same = self.architecture == machine.architecture
        return same and set(self.features) <= set(machine.features)

    def measured_on(self, hardware: Target) -> Target | None:
        """A preset names an instruction set, so any machine with that and with enough cores will do."""
        is_preset = self.name in PRESETS and self.runs_on(hardware)
        matches = is_preset or self.key == hardware.key
        return self if matches and self.threads <= hardware.cores else None

    def preferring_threads(self, threads: int) -> Target:
        return self.with_threads(threads)

    def using_all_cores(self) -> Target:
        return replace(self, threads=self.cores)

    def with_threads(self, threads: object) -> Target:
        if threads is None:
            return self
        return replace(
            self, threads=whole_number("threads", threads, 1, limits.THREADS, TargetError)
        )

    def __str__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.name} ({self.isa}), {threads}"

    def facts(self) -> dict[str, str]:
        caches = {"L1": self.l1_bytes, "L2": self.l2_bytes, "L3": self.l3_bytes}
        return {
            "processor": f"{self.architecture}, {self.cpu}",
            "vectors": f"{self.isa}, {self.vector_registers} registers of {self.vector_bytes} bytes",
            "dot products": ", ".join(self.instructions) or "none",
            "caches": ", ".join(f"{level} {format_bytes(size)}" for level, size in caches.items()),
            "cores": f"{self.cores} usable; {self.threads} thread(s)",
        }

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "kind"}

    def to_json(self) -> dict[str, Any]:
        derived = {"vector_bytes": self.vector_bytes, "vector_registers": self.vector_registers}
        described = self._fields() | {"features": list(self.features)}
        return {"kind": self.kind, "id": self.key, **described, **derived}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Target:
        required = [field.name for field in fields(Target) if field.name != "threads"]
        optional = ["kind", "id", "threads", "vector_bytes", "vector_registers"]
        record("the target", value, required, optional, TargetError)
        architecture = choice("architecture", value["architecture"], ARCHITECTURES, TargetError)
        known = FEATURES[architecture]
        given = listed("the target's features", value["features"], TargetError)
        features = {choice("feature", feature, known, TargetError) for feature in given}
        for key, pattern in (("name", r"[ -~]{1,200}"), ("cpu", r"[\w.-]{1,64}")):
            if not isinstance(value[key], str) or not re.fullmatch(pattern, value[key], re.ASCII):
                raise TargetError(f"the target's {key} cannot be {shown(value[key])}")
        caches = [
            whole_number(key, value[key], KIB, error=TargetError)
            for key in ("l1_bytes", "l2_bytes", "l3_bytes")
        ]
        cores = whole_number("cores", value["cores"], 1, limits.THREADS, TargetError)
        ordered = tuple(feature for feature in known if feature in features)
        target = cls(
            value["name"], architecture, value["cpu"], ordered,
            caches[0], caches[1], caches[2], cores, cores,
        )  # fmt: skip
        return target.with_threads(value.get("threads"))


_AVX2 = ("sse2", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_VNNI, _DOTPROD = (*_AVX512, "avx512vnni"), ("neon", "dotprod")
PRESETS = {
    target.name: target
    for target in (
        Target("cpu:avx2", "x86_64", "x86-64-v3", _AVX2, 32 * KIB, 512 * KIB, 16 * MIB, 4, 4),
        Target("cpu:avx512", "x86_64", "x86-64-v4", _AVX512, 32 * KIB, MIB, 32 * MIB, 4, 4),
        Target("cpu:neon", "aarch64", "generic", ("neon",), 64 * KIB, MIB, 32 * MIB, 4, 4),
        Target(
            "cpu:avxvnni", "x86_64", "x86-64-v3", (*_AVX2, "avxvnni"), 48 * KIB, MIB, 16 * MIB, 4, 4
        ),
        Target("cpu:avx512vnni", "x86_64", "x86-64-v4", _VNNI, 32 * KIB, MIB, 32 * MIB, 4, 4),
        Target(
            "cpu:avx512bf16",
            "x86_64",
            "x86-64-v4",
            (*_VNNI, "avx512bf16"),
            32 * KIB,
            MIB,
            32 * MIB,
            4,
            4,
        ),
        Target("cpu:dotprod", "aarch64", "generic", _DOTPROD, 64 * KIB, MIB, 32 * MIB, 4, 4),
        Target(
            "cpu:i8mm",
            "aarch64",
            "generic",
            (*_DOTPROD, "i8mm", "bf16"),
            64 * KIB,
            MIB,
            32 * MIB,
            4,
            4,
        ),
    )
}
