"""What `explain` says about a loop nest: its plan, each pass to machine code, and what limits it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, TypeGuard, cast

from codegen.loops.binary import llvm_text
from codegen.loops.scans import lower_loops
from codegen.pseudocode import format_module
from cost_model import machine
from cost_model.loops.estimate import Estimator
from tensor_ir.loops.plan import LoopPlan
from tensor_ir.loops.planned import Assignment, KernelCall, Scan, Step
from tensor_ir.loops.tree import Kind, Loop, walk
from tilewright_runtime.cpu.machine_code import compile_assembly
from tilewright_runtime.tensors import DTYPE_BYTES
from tuner.answer import Answer
from tuner.explain.choices import listed

_RESOURCES = {
    "loops": "arithmetic and loads",
    "products": "matrix products",
    "second_cache": "L2 bandwidth",
    "third_cache": "L3 bandwidth",
    "memory": "memory bandwidth",
    "threads": "starting threads",
}


def quantities(answer: Answer) -> dict[str, Any]:
    """Gives the same fields as for a tensor program. Operations and traffic are not counted."""
    plan = cast(LoopPlan, answer.plan)
    assert plan.schedule.loops
    estimator, arrays = Estimator(plan.nest, plan.target), plan.nest.body.arrays
    nests = [asdict(own) for own in estimator.cycles(plan.schedule.loops)]
    busy_s = {
        words: sum(own[key] for own in nests) / machine.CYCLES_PER_S
        for key, words in _RESOURCES.items()
    }
    return {
        "instructions": [],
        "flops": None,
        "written_flops": None,
        "threads_used": _threads_used(plan),
        "tensor_bytes": sum(tensor.size_bytes for tensor in plan.nest.inputs + plan.nest.outputs),
        "scratch_bytes": plan.scratch_bytes,
        "packed_bytes": 0,
        "buffers": [
            {
                "name": arrays[name].label,
                "storage": "local" if buffer.is_private else "shared",
                "bytes": buffer.size * DTYPE_BYTES[buffer.dtype],
            }
            for name, buffer in plan.buffers.items()
            if name in arrays
        ],
        "roofline": None,
        "estimated": {
            "latency_s": estimator.seconds(plan.schedule.loops),
            "bytes_into": {},
            "limits": {
                name: s for name, s in sorted(busy_s.items(), key=lambda item: -item[1]) if s
            },
            "gain_over_unfused": None,
        },
    }


def choices(answer: Answer) -> dict[str, list[str]]:
    """Gives the sentences about each topic, as for a tensor program."""
    plan = cast(LoopPlan, answer.plan)
    assert plan.schedule.loops
    if plan.schedule.loops.numba:
        return {"kernel": ["Numba's own kernel was the fastest, so the loops run as written."]}
    loops = [node for node in walk(plan.schedule.loops.nests) if isinstance(node, Loop)]
    paths = list(_paths(plan.steps, ()))
    tiled = [str(loop.step) for loop in loops if loop.step > 1]
    orders = {", ".join(scan.label for scan in scans): None for _, scans in paths if scans}
    fused = [listed(loop.row_of) for loop in plan.schedule.loops.nests if _is_fused(loop)]
    lanes = max((max(scan.widths, default=1) for _, scans in paths for scan in scans), default=1)
    unit = f"up to {lanes} elements at a time, in vectors" if lanes > 1 else "one element at a time"
    products = [step.statement.name for step, _ in paths if isinstance(step, KernelCall)]
    handed = [f"Tiles of {listed(products)} go to a tuned matrix product."] if products else []
    return {
        "tiles": [
            f"Loops are cut into tiles of {listed(tiled)}." if tiled else "No loop is tiled."
        ],
        "loop order": [f"From the outside in: {order}." for order in orders] or ["It has no loop."],
        "fusion": [f"{names} share one loop nest." for names in fused] or ["Nothing is fused."],
        "rewrites": [*_transformations(plan, loops)],
        "instructions": [f"{plan.target.isa}: {unit}.", *handed],
        "threads": [
            f"Up to {_threads_used(plan)} of the target's {plan.target.threads} thread(s)."
        ],
    }


def _is_fused(node: object) -> TypeGuard[Loop]:
    return isinstance(node, Loop) and len(node.rows) > 1


def _transformations(plan: LoopPlan, loops: Sequence[Loop]) -> Iterator[str]:
    if any(sum(map(bool, row.coefficients)) > 1 for loop in loops for _, row in loop.rows):
        yield "Loops are skewed, so that their tiles respect the dependences. That changes no result."
    if any(loop.kind is Kind.WAVEFRONT for loop in loops):
        yield "Tiles run by diagonals, each diagonal in parallel. That changes no result."
    if plan.is_exact:
        yield "Every sum keeps its order, so the results have the bits of the loops as written."
    else:
        yield "Sums may be reordered and products added unrounded, so last bits may differ."


def _paths(
    steps: Sequence[Step], around: tuple[Scan, ...]
) -> Iterator[tuple[Assignment | KernelCall, tuple[Scan, ...]]]:
    """Yields each of the function's statements with the loops around it."""
    for step in steps:
        if isinstance(step, Scan):
            yield from _paths(step.body, (*around, step))
        elif step.statement:
            yield step, around


def _threads_used(plan: LoopPlan) -> int:
    is_parallel = any(scan.shared for _, scans in _paths(plan.steps, ()) for scan in scans)
    is_numba_parallel = plan.schedule.loops and plan.schedule.loops.numba == "parallel"
    return plan.schedule.threads if is_parallel or is_numba_parallel else 1


def steps(answer: Answer) -> dict[str, Callable[[], str]]:
    """Gives, by name, the functions that print each pass."""
    plan = cast(LoopPlan, answer.plan)
    return {
        "program": lambda: plan.nest.source,
        "dependences": lambda: "\n".join(map(str, plan.nest.dependences())),
        "plan": lambda: answer.loop_nest,
        "ir": lambda: format_module(lower_loops(plan)),
        "llvm": lambda: llvm_text(plan),
        "assembly": lambda: compile_assembly(llvm_text(plan), plan.target.architecture),
    }
