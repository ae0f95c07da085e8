"""Exports the schedule as JSON, and the LLVM module that Tilewright itself runs."""

import json

from codegen.binary import llvm_text
from codegen.exports.subject import Subject
from tensor_ir.plan.nest import BasePlan, Plan

_LLVM_ABI = """
  void tw_bind(void **table, parallel_for *run_tasks);  once for each set of constants
  void tw_run(void **table, parallel_for *run_tasks);   for each call

  typedef void tasks(void **table, int64_t thread, int64_t first, int64_t end);
  typedef void parallel_for(tasks *body, void **table, int64_t count, int64_t threads);

run_tasks must call body on ranges that cover 0 to count once. Calls that overlap in time need
different values of thread, below threads. The simplest one is body(table, 0, 0, count).
Tensors are row-major, and no output may overlap another tensor.

"""


def as_json(subject: Subject[BasePlan]) -> str:
    """Gives the workload, the target and the schedule, with the user's names for the canonical ids."""
    workload, plan = subject.workload, subject.plan
    document = {
        "workload": workload.to_json(),
        "target": plan.target.to_json(),
        "schedule": plan.schedule.to_json(),
        "names": {"tensors": workload.labels.tensors, "axes": workload.labels.axes},
        # Many JSON readers forget the order of an object's keys, so a list repeats it.
        "arguments": [tensor.name for tensor in workload.inputs + workload.outputs],
    }
    return json.dumps(document, indent=2) + "\n"


def table_text(subject: Subject[BasePlan], bind: str = "tw_bind", run: str = "tw_run") -> str:
    """Says what each slot of the kernel's table holds, for a heading that names these two functions."""
    plan, slots = subject.plan, list(subject.parameters)
    slots += [
        f"the address of the int64 {size}, which nothing checks" for size in subject.sizes.values()
    ]
    slots.append(f"{plan.memory.packed_bytes} bytes that {bind} fills and {run} reads")
    slots.append(f"{plan.scratch_bytes} bytes of scratch, for one call at a time")
    if plan.fault_offset is not None:
        slots[-1] += (
            f"; a run sets its int32 at byte {plan.fault_offset} to 1 if an index is out of range"
        )
    return "".join(f"table[{number}]: {slot}\n" for number, slot in enumerate(slots))


def as_llvm(subject: Subject[Plan]) -> str:
    plan = subject.ordered_plan
    return subject.heading(";", _LLVM_ABI + table_text(subject)) + "\n" + llvm_text(plan)
