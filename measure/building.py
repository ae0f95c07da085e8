"""The service that compiles candidates. It runs in children, since LLVM may abort or crawl."""

import gc
import hashlib
from typing import NamedTuple, TypeAlias

from codegen.binary import build, llvm_text
from tensor_ir.plan.planner import plan
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.gpu.binary import GpuBinary

AnyBinary: TypeAlias = Binary | GpuBinary


class Built(NamedTuple):
    """A compiled candidate. Schedules that generate the same code have the same `code_key`."""

    code_key: str
    binary: AnyBinary | None  # None if the code is already known


def code_key_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class BuildService:
    def __init__(self) -> None:
        # Lowering makes many small objects, and collecting at the usual rate adds a third.
        gc.freeze()
        gc.set_threshold(100_000)

    def build(self, program: Program, schedule: Schedule, target: Target, known: set[str]) -> Built:
        """Compiles a schedule for the CPU, unless the key of its code is among the `known`."""
        planned = plan(program, schedule, target)
        text = llvm_text(planned)
        code_key = code_key_of(text)
        return Built(code_key, None if code_key in known else build(planned, text))
