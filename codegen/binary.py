"""Compiles a CPU plan to machine code."""

from codegen.llvm.printer import print_module
from codegen.lowering.nests import lower
from tensor_ir.plan.nest import Plan
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.machine_code import compile_object


def llvm_text(plan: Plan) -> str:
    """Lowers the plan and prints it as an LLVM module."""
    return print_module(lower(plan), plan.target)


def build(plan: Plan, text: str | None = None) -> Binary:
    """Compiles the plan. A caller that already has its `llvm_text` can pass that as `text`."""
    code = compile_object(text or llvm_text(plan), plan.target.architecture)
    return Binary(
        code, plan.memory.packed_bytes, plan.scratch_bytes, plan.bind_inputs, plan.fault_offset
    )
