"""The service that compiles candidates. It runs in children, since LLVM may abort or crawl."""

import gc
import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from codegen.binary import build, llvm_text
from codegen.incremental import build_routines, routine_texts
from tensor_ir.plan.planner import plan
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.gpu.binary import GpuBinary

AnyBinary: TypeAlias = Binary | GpuBinary


@dataclass(frozen=True)
class LoopBinary(Binary):
    """A candidate of a loop nest. If it names one of Numba's kernels, it has no code of its own."""

    is_exact: bool = False
    numba: str = ""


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
        if program.is_loops:
            return _built_loops(program, schedule, target, known)
        planned = plan(program, schedule, target)
        texts = routine_texts(planned)
        code_key = code_key_of("".join(texts))
        return Built(code_key, None if code_key in known else build_routines(planned, texts))

    def build_whole(self, program: Program, schedule: Schedule, target: Target) -> Built:
        """Compiles a schedule into one object file, which is how a model links and saves it."""
        planned = plan(program, schedule, target)
        text = llvm_text(planned)
        return Built(code_key_of(text), build(planned, text))


def _built_loops(nest: Any, schedule: Schedule, target: Target, known: set[str]) -> Built:
    from codegen.loops import binary  # only loops need isl
    from tensor_ir.loops.planner import plan_loops

    if schedule.loops and (numba := schedule.loops.numba):
        return Built(code_key_of(numba), LoopBinary(b"", 0, 0, frozenset(), numba=numba))
    planned = plan_loops(nest, schedule, target)
    text = binary.llvm_text(planned)
    if (code_key := code_key_of(text)) in known:
        return Built(code_key, None)
    return Built(
        code_key, LoopBinary(**vars(binary.build(planned, text)), is_exact=planned.is_exact)
    )
