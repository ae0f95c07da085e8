"""Writes a short C program that calls the `c` export, for a user to start from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from codegen.exports.interface import ELEMENTS
from codegen.exports.subject import Subject
from tensor_ir.plan.nest import BasePlan
from tilewright_runtime.sizes import capacities


class Example(NamedTuple):
    """A program in `main.c`, the command that builds it beside the export, and its main line."""

    source: str
    command: str
    call: str


def example_for(subject: Subject[BasePlan]) -> Example:
    if subject.plan.schedule.loops:
        from codegen.exports import loops  # only loops need isl

        return loops.example(subject)
    prefix, tensors = subject.prefix, subject.parameters
    declared = [
        allocation(
            name, tensors[name].dtype, capacities(tensors[name].shape), subject.described(name)
        )
        for name in subject.passed
    ]
    declared += [
        f"int64_t {subject.sizes[name]} = {last};  // from {first} to {last}"
        for name, first, last in subject.workload.program.sizing.dims
    ]
    declared.append(f"void *packed = malloc({prefix.upper()}_PACKED_BYTES);")
    pack = ", ".join([*subject.packed_from, "packed", "scratch"])
    run = ", ".join([*subject.passed, *subject.sizes.values(), "packed", "scratch"])
    calls = [f"{prefix}_pack({pack});  // once for each set of constants", f"{prefix}_run({run});"]
    return program(subject, declared, calls)


def allocation(name: str, dtype: str, shape: Sequence[int], comment: str) -> str:
    element = ELEMENTS[dtype]
    return f"{element} *{name} = calloc({math.prod(shape)}, sizeof({element}));  // {comment}"


def program(subject: Subject[Any], declared: Sequence[str], calls: Sequence[str]) -> Example:
    """Joins the declarations and the calls. The last call is the one that gives a result."""
    prefix = subject.prefix
    body = [
        f"if (!{prefix}_supported()) return 1;",
        *declared,
        f"void *scratch = malloc({prefix.upper()}_SCRATCH_BYTES);",
        "// Fill the inputs here, row by row.",
        *calls,
        "// Use the results here.",
        "return 0;",
    ]
    head = (
        f'#include <stdlib.h>\n#define TW_HEADER_ONLY\n#include "{prefix}.c"\n\nint main(void) {{'
    )
    source = "\n  ".join([head, *body]) + "\n}\n"
    return Example(source, f"cc -O2 -fopenmp main.c {prefix}.c -lm -o main", calls[-1])
