"""Exports a loop nest: as self-contained C, or its schedule as JSON."""

import json
from collections.abc import Callable
from typing import Any

from codegen.c.printer import print_c
from codegen.exports import c, c_example, interface
from codegen.exports.subject import Subject, parameter_name
from codegen.loops.scans import lower_loops
from tensor_ir.loops.plan import LoopPlan
from tensor_ir.loops.printer import format_loops

_USAGE = """\
  cc -O2 -fopenmp -c {prefix}.c                   with gcc 12 or clang 14, or newer; link with -lm

  {prefix}_run({arguments}, scratch);

- The arguments are the function's own, without those whose values are fixed, and then its results.
- The caller owns all memory, and any of it may have any alignment. Nothing is allocated or kept.
- scratch has {macro}_SCRATCH_BYTES, and serves one call at a time.
- Arrays are row-major, and none that is written may overlap another.
- It uses at most {threads} thread(s), and no more than OMP_NUM_THREADS or omp_set_num_threads allow.
- {prefix}_supported tells whether this processor has the instructions. With -DTW_PORTABLE, any will do.
"""


def as_json(subject: Subject[Any]) -> str:
    plan: LoopPlan = subject.plan
    document = {
        "workload": subject.workload.to_json(),
        "target": plan.target.to_json(),
        "schedule": plan.schedule.to_json(),
        "arguments": plan.nest.parameters,
    }
    return json.dumps(document, indent=2) + "\n"


def as_one_file(subject: Subject[Any]) -> str:
    return c.one_file(_header(subject), _source(subject))


def as_header_and_source(subject: Subject[Any]) -> tuple[str, str]:
    return _header(subject), f'#include "{subject.prefix}.h"\n\n{_source(subject)}'


WRITERS: dict[str, Callable[[Subject[Any]], str]] = {"json": as_json, "c": as_one_file}


def example(subject: Subject[Any]) -> c_example.Example:
    plan: LoopPlan = subject.plan
    parameters, declared = _parameters(plan), []
    for name, own in parameters.items():
        array = plan.nest.body.arrays[name]
        if array.shape or any(tensor.name == name for tensor in plan.nest.outputs):
            comment = f"{array.dtype}{list(array.shape)}"
            declared.append(c_example.allocation(own, array.dtype, array.shape, comment))
        else:
            declared.append(f"{interface.ELEMENTS[array.dtype]} {own} = 1;")
    call = f"{subject.prefix}_run({', '.join(parameters.values())}, scratch);"
    return c_example.program(subject, declared, [call])


def _parameters(plan: LoopPlan) -> dict[str, str]:
    """Gives the name in C of each argument and result."""
    nest = plan.nest
    names = {t.name: parameter_name("in", n, t.name) for n, t in enumerate(nest.arguments)}
    results = [tensor.name for tensor in nest.outputs if tensor.name not in names]
    return names | {name: f"out_{number}" for number, name in enumerate(results)}


def _signature(subject: Subject[Any]) -> str:
    plan: LoopPlan = subject.plan
    declared = []
    for name, parameter in _parameters(plan).items():
        array = plan.nest.body.arrays[name]
        element = interface.ELEMENTS[array.dtype]
        if any(tensor.name == name for tensor in plan.nest.outputs):
            declared.append(f"{element} *{parameter}")
        else:
            declared.append(
                f"const {element} *{parameter}" if array.shape else f"{element} {parameter}"
            )
    return f"void {subject.prefix}_run({', '.join(declared)}, void *scratch)"


def _header(subject: Subject[Any]) -> str:
    plan: LoopPlan = subject.plan
    prefix, parameters, arrays = subject.prefix, _parameters(plan), plan.nest.body.arrays
    usage = _USAGE.format(
        prefix=prefix,
        macro=prefix.upper(),
        arguments=", ".join(parameters.values()),
        threads=plan.schedule.threads,
    )
    lines = [
        *usage.splitlines(),
        "",
        *(
            f"  {own}: {arrays[name].dtype}{list(arrays[name].shape)}"
            for name, own in parameters.items()
        ),
        *(f"  {name} is fixed at {value}" for name, value in plan.nest.fixed),
        "",
        "It computes:",
        *(f"  {line}" for line in format_loops(plan).splitlines()),
    ]
    functions = [f"int {prefix}_supported(void)", _signature(subject)]
    sizes = {"SCRATCH_BYTES": c.with_slack(plan.scratch_bytes)}
    return f"{subject.commented('//', lines)}\n{interface.header_of(prefix, sizes, functions)}"


def _source(subject: Subject[Any]) -> str:
    plan: LoopPlan = subject.plan
    printed, parameters = (
        print_c(lower_loops(plan), plan.target, has_int64_data=True),
        _parameters(plan),
    )
    slots = [f"(char *){'' if t.shape else '&'}{parameters[t.name]}" for t in plan.nest.inputs]
    slots += [f"(char *){parameters[tensor.name]}" for tensor in plan.nest.outputs]
    table = f"char *const table[] = {{{', '.join(slots)}, 0, aligned(scratch)}};"
    run = "\n  ".join([f"{_signature(subject)} {{", table, *printed.run]) + "\n}\n"
    supported = c.supported_function(subject.prefix, plan.target)
    return "\n\n".join(
        [c.prelude(plan.target, plan.schedule.threads), printed.functions, supported, run]
    )
