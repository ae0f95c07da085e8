"""Compiles a CPU plan to machine code."""

from dataclasses import replace

from codegen.llvm.printer import print_module
from codegen.lowering.routines import outline
from tensor_ir.plan.nest import Plan
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.machine_code import compile_object


def llvm_text(plan: Plan) -> str:
    """Lowers the plan and prints it as an LLVM module."""
    module, sources = outline(plan)
    routines = tuple(source.lowered() for source in sources)
    return print_module(replace(module, routines=routines), plan.target)


def build(plan: Plan, text: str | None = None) -> Binary:
    """Compiles the plan. A caller that already has its `llvm_text` can pass that as `text`."""
    return binary_of(plan, compile_object(text or llvm_text(plan), plan.target.architecture))


def binary_of(plan: Plan, code: bytes, *routines: bytes) -> Binary:
    """Puts a plan's object files together with what a caller must know of it."""
    sizes = plan.memory.packed_bytes, plan.scratch_bytes
    return Binary(code, *sizes, plan.bind_inputs, plan.fault_offset, routines=routines)
