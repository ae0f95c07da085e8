"""Compiles the plan of a loop nest to machine code."""

from codegen.llvm.printer import print_module
from codegen.loops.scans import lower_loops
from tensor_ir.loops.plan import LoopPlan
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.machine_code import compile_object


def llvm_text(plan: LoopPlan) -> str:
    return print_module(lower_loops(plan), plan.target)


def build(plan: LoopPlan, text: str | None = None) -> Binary:
    """Compiles the plan. A caller that already has its `llvm_text` can pass that as `text`."""
    code = compile_object(text or llvm_text(plan), plan.target.architecture)
    return Binary(code, packed_bytes=0, scratch_bytes=plan.scratch_bytes, bind_inputs=frozenset())
