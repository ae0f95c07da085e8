"""Exports self-contained C: the kernel, its interface, and a `main` that checks and times it."""

from codegen.c.printer import print_c
from codegen.exports import c_sizes, interface
from codegen.exports.c_main import main_text
from codegen.exports.subject import Subject, filled
from codegen.lowering.nests import lower
from tensor_ir.plan.nest import Plan
from tensor_ir.targets.cpu import CACHE_LINE_BYTES, Target

_USAGE = """
  cc -O2 -fopenmp -c {prefix}.c                   with gcc 12 or clang 14, or newer; link with -lm
  cc -O2 -fopenmp -DTW_MAIN {prefix}.c -lm        a program that checks and times it

{calls}
- The caller owns all memory, and any of it may have any alignment. Nothing is allocated or kept.
- packed has {macro}_PACKED_BYTES. Calls may share it, but it must stay where it was filled.
- scratch has {macro}_SCRATCH_BYTES, and serves one call at a time. Either may be null if its size is 0.
- Tensors are row-major, and no output may overlap another tensor. The 16-bit floats are given as bits.
- It uses at most {threads} thread(s), and no more than OMP_NUM_THREADS or omp_set_num_threads allow.
- It is safe inside a parallel region. There, and without -fopenmp, it uses the calling thread alone.
- {prefix}_supported tells whether this processor has the instructions. With -DTW_PORTABLE, any will do.
"""
_SIZES_USAGE = (
    "- A run returns 0. It returns 1 and writes nothing unless its sizes meet all of these:\n"
)
_FAULT_USAGE = """\
- After a run, {prefix}_faulted(scratch) is 1 if an index was out of range. The outputs are then wrong.
"""
# The export's `_supported` function asks the processor for those of these that the target has.
_CHECKED_FEATURES = (
    "sse4.2",
    "avx",
    "avx2",
    "fma",
    "bmi2",
    "avx512f",
    "avx512vl",
    "avx512bw",
    "avx512dq",
    "avx512vnni",
    "avx512bf16",
)
# Not every compiler's `__builtin_cpu_supports` knows these, so they are not in that list.
_UNCHECKED_FEATURES = ("f16c", "avxvnni")
_AVX_VNNI_BIT = 4  # of EAX, in leaf 7 and subleaf 1 of CPUID
_ASK_FOR_AVX_VNNI = """\
#if TW_NATIVE
  unsigned leaf[4];
  __asm__("cpuid" : "=a"(leaf[0]), "=b"(leaf[1]), "=c"(leaf[2]), "=d"(leaf[3]) : "a"(7), "c"(1));
#endif
"""


def as_one_file(subject: Subject[Plan]) -> str:
    """Gives one file, which can also be included as its own header."""
    return one_file(_header(subject), _source(subject))


def one_file(header: str, source: str) -> str:
    return (
        f"{header}\n// To include only the declarations above, define "
        f"this first.\n#ifndef TW_HEADER_ONLY\n{source}#endif\n"
    )


def as_header_and_source(subject: Subject[Plan]) -> tuple[str, str]:
    return _header(subject), f'#include "{subject.prefix}.h"\n\n{_source(subject)}'


def _header(subject: Subject[Plan]) -> str:
    """Writes the heading and the declarations."""
    packed_bytes = with_slack(subject.plan.memory.packed_bytes)
    scratch_bytes = with_slack(subject.plan.scratch_bytes)
    functions = [
        f"int {subject.prefix}_supported(void)",
        *(_signature(subject, function) for function in ("pack", "run")),
    ]
    has_faults = subject.plan.fault_offset is not None
    if has_faults:
        functions.append(_fault_signature(subject))
    usage = (_USAGE + _FAULT_USAGE if has_faults else _USAGE).format(
        prefix=subject.prefix,
        macro=subject.prefix.upper(),
        calls=interface.calls(subject),
        threads=subject.plan.schedule.threads,
    )
    if tests := c_sizes.requirements(subject.workload.program.sizing, subject.sizes):
        usage += _SIZES_USAGE + "".join(f"    {test}\n" for test in tests)
    declarations = interface.header(subject, packed_bytes, scratch_bytes, functions)
    return f"{subject.heading('//', usage)}\n{declarations}"


def _signature(subject: Subject[Plan], function: str) -> str:
    return interface.signature(
        subject, function, "int" if subject.sizes and function == "run" else "void"
    )


def _fault_signature(subject: Subject[Plan]) -> str:
    return f"int {subject.prefix}_faulted(const void *scratch)"


def with_slack(size_bytes: int) -> int:
    """Adds what the export may skip to align the caller's memory. A size of 0 stays 0."""
    return size_bytes + CACHE_LINE_BYTES if size_bytes else 0


def prelude(target: Target, threads: int) -> str:
    """Writes the macros and functions that printed kernels rely on, for at most so many threads."""
    enabled = ["sse2", *_checked_features(target)]
    enabled += (feature for feature in _UNCHECKED_FEATURES if feature in target.features)
    return filled(
        "prelude.c.txt",
        architecture=target.architecture,
        intrinsics="immintrin.h" if target.architecture == "x86_64" else "arm_neon.h",
        features=",".join(enabled),
        vector_bits=8 * target.vector_bytes,
        threads=threads,
    )


def supported_function(prefix: str, target: Target) -> str:
    """Writes the function that tells whether a processor has the target's instructions."""
    tests = "".join(f'\n    && __builtin_cpu_supports("{f}")' for f in _checked_features(target))
    asking = ""
    if "avxvnni" in target.features:
        asking, tests = _ASK_FOR_AVX_VNNI, f"{tests}\n    && (leaf[0] >> {_AVX_VNNI_BIT} & 1)"
    return f"int {prefix}_supported(void) {{\n{asking}  return 1\n#if TW_NATIVE{tests}\n#endif\n  ;\n}}"


def _checked_features(target: Target) -> list[str]:
    return [feature for feature in target.features if feature in _CHECKED_FEATURES]


def _source(subject: Subject[Plan]) -> str:
    """Writes the prelude, the kernel, the public functions and the optional `main`."""
    plan = subject.ordered_plan
    target = plan.target
    printed = print_c(lower(plan), target, has_int64_data="int64" in plan.graph.used_dtypes)
    parts = [prelude(target, plan.schedule.threads), printed.functions]
    parts.append(supported_function(subject.prefix, target))
    for function, calls in (("pack", printed.bind), ("run", printed.run)):
        table = interface.table(subject, function, "aligned(packed)", "aligned(scratch)")
        body = [table, *calls]
        if subject.sizes and function == "run":
            body = [
                *c_sizes.refusal(subject.workload.program.sizing, subject.sizes, 1),
                *body,
                "return 0;",
            ]
        parts.append("\n  ".join([f"{_signature(subject, function)} {{", *body]) + "\n}")
    if plan.fault_offset is not None:
        parts.append(
            f"{_fault_signature(subject)} {{\n  int32_t fault;\n"
            f"  __builtin_memcpy(&fault, aligned(scratch) + {plan.fault_offset}, sizeof fault);\n"
            f"  return fault;\n}}"
        )
    return "\n\n".join([*parts, f"#ifdef TW_MAIN\n{main_text(subject)}#endif\n"])
