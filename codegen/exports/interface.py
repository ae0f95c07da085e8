"""Writes the C interface that the `c` and `cuda` exports share.

It has two functions. "pack" does the work of the plan's `bind`, and "run" that of each call.
"""

from collections.abc import Mapping, Sequence

from codegen.exports.subject import Subject
from tensor_ir.plan.nest import BasePlan

ELEMENTS = {
    "float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t",
    "int8": "int8_t", "int32": "int32_t", "int64": "int64_t", "int16": "int16_t",
    "uint8": "uint8_t", "uint16": "uint16_t", "bool": "uint8_t",
}  # fmt: skip


def signature(
    subject: Subject[BasePlan], function: str, returned: str = "void", more: Sequence[str] = ()
) -> str:
    """Gives the signature of "pack" or of "run", with `more` as its last parameters."""
    names = subject.packed_from if function == "pack" else subject.passed
    tensors, written = [], {source for _, source in subject.workload.program.updates}
    for name in names:
        pointer = f"{ELEMENTS[subject.parameters[name].dtype]} *{name}"
        is_read_only = name.startswith("in") and subject.parameters[name].name not in written
        tensors.append(f"const {pointer}" if is_read_only else pointer)
    tensors += [f"int64_t {size}" for size in subject.sizes.values()] if function == "run" else []
    memory = ["const void *packed" if function == "run" else "void *packed", "void *scratch"]
    return f"{returned} {subject.prefix}_{function}({', '.join([*tensors, *memory, *more])})"


def calls(subject: Subject[BasePlan], more: Sequence[str] = ()) -> str:
    """Shows both calls with their arguments, for the comment that heads an export."""
    pack, run = (
        ", ".join([*names, "packed", "scratch", *more])
        for names in (subject.packed_from, [*subject.passed, *subject.sizes.values()])
    )
    return (
        f"  {subject.prefix}_pack({pack});    once for each set of constants\n"
        f"  {subject.prefix}_run({run});    for each result\n"
    )


def table(subject: Subject[BasePlan], function: str, packed: str, scratch: str) -> str:
    """Declares the kernel's table inside "pack" or "run". A tensor that it is not given is null there."""
    given = subject.packed_from if function == "pack" else subject.passed
    slots = [f"(char *){name}" if name in given else "0" for name in subject.parameters]
    slots += [f"(char *)&{size}" if function == "run" else "0" for size in subject.sizes.values()]
    return f"char *const table[] = {{{', '.join([*slots, packed, scratch])}}};"


def header(
    subject: Subject[BasePlan], packed_bytes: int, scratch_bytes: int, declarations: Sequence[str]
) -> str:
    """Writes a header with the two sizes and the declarations, for both C and C++."""
    sizes = {"PACKED_BYTES": packed_bytes, "SCRATCH_BYTES": scratch_bytes}
    return header_of(subject.prefix, sizes, declarations)


def header_of(prefix: str, sizes: Mapping[str, int], declarations: Sequence[str]) -> str:
    """Writes a header with a macro for each size, whose name gets the prefix in capitals."""
    macro = prefix.upper()
    defined = "\n".join(f"#define {macro}_{name} {size}ull" for name, size in sizes.items())
    declared = "\n".join(f"{declaration};" for declaration in declarations)
    return f"""\
#ifndef {macro}_H
#define {macro}_H

#include <stdint.h>

{defined}

#ifdef __cplusplus
extern "C" {{
#endif
{declared}
#ifdef __cplusplus
}}
#endif

#endif
"""
