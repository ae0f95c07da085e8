"""What `explain` says about a loop nest: its plan, each pass to machine code, and what limits it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, cast

from codegen.loops.binary import llvm_text
from codegen.loops.scans import lower_loops
from codegen.pseudocode import format_module
from cost_model import machine
from cost_model.loops.estimate import Estimator
from tensor_ir.loops.plan import LoopPlan
from tilewright_runtime.cpu.machine_code import compile_assembly
from tilewright_runtime.tensors import DTYPE_BYTES
from tuner.answer import Answer

_RESOURCES = {
    "loops": "arithmetic and loads",
    "products": "matrix products",
    "second_cache": "L2 bandwidth",
    "third_cache": "L3 bandwidth",
    "memory": "memory bandwidth",
    "threads": "starting threads",
}


def explanation(answer: Answer) -> dict[str, Any]:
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
        "loop_nest": answer.loop_nest,
        "instructions": [],
        "flops": None,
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
