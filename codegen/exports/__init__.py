"""Exports write a plan as text for other programs. The same plan always gives the same bytes.

`FORMATS` lists them. Each takes a `subject.Subject`, and some fill in a `.txt` template from this
folder.

- `plain`, `c`, `cuda` and `numba` hold the kernel that Tilewright itself runs, or its schedule as JSON.
  `interface` writes the C declarations, `c_sizes` the run-time sizes, and `c_main` a
  program that tests the C export. `c_example` is a short one that calls it.
  `c_library` joins the C of many kernels into a whole model.
- `tvm`, `halide` and `mlir` restate the plan's nests and leave lowering to that compiler. They build on
  `definitions` and `formulas`. `integers` serves TVM and Halide, `even_tiling` TVM, and `linalg` MLIR.
- `loops` writes the C and the JSON of a loop nest.
- `triton` gives only hints for block sizes.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from codegen.exports import c, cuda, halide, mlir, numba, plain, triton, tvm
from codegen.exports.integers import typed_obstacle
from codegen.exports.subject import Subject
from tensor_ir.errors import InputError
from tensor_ir.fields import choice
from tensor_ir.plan.nest import BasePlan
from tensor_ir.targets.kinds import KINDS


class Format(NamedTuple):
    """A format says how one export is written, and which plans it can express."""

    write: Callable[[Subject[Any]], str]
    suffix: str
    kinds: Collection[str]  # of hardware, whose plans `write` takes
    obstacle: Callable[[BasePlan], str | None] = lambda plan: None
    takes_sizes: bool = False  # whether it can express run-time sizes and updates


FORMATS = {
    "json": Format(plain.as_json, ".json", KINDS, takes_sizes=True),
    "c": Format(c.as_one_file, ".c", ("cpu",), takes_sizes=True),
    "cuda": Format(cuda.as_one_file, ".cu", ("cuda",)),
    "llvm": Format(plain.as_llvm, ".ll", ("cpu",), takes_sizes=True),
    "numba": Format(numba.as_module, ".py", ("cpu",)),
    "tvm": Format(tvm.as_module, ".py", ("cpu",), typed_obstacle),
    "halide": Format(halide.as_module, ".py", ("cpu",), typed_obstacle),
    "mlir": Format(mlir.as_module, ".mlir", ("cpu",), mlir.obstacle),
    "triton": Format(triton.as_module, ".py", ("cuda",), triton.obstacle),
}
_LOOP_FORMATS = ("c", "json")
_HEADER_AND_SOURCE: dict[str, Callable[[Subject[Any]], tuple[str, str]]] = {
    "c": c.as_header_and_source,
    "cuda": cuda.as_header_and_source,
}


def check_format(name: object) -> str:
    """Gives the name back if it is a format's, and otherwise raises an InputError that lists them."""
    return choice("export format", name, FORMATS, InputError)


def formats_for(kind: str, is_loops: bool = False) -> list[str]:
    usable = (name for name, format in FORMATS.items() if kind in format.kinds)
    return [name for name in usable if name in _LOOP_FORMATS or not is_loops]


def require_kind(name: str, kind: str) -> None:
    """Raises InputError unless the format is for this kind of hardware."""
    kinds = FORMATS[check_format(name)].kinds
    if kind not in kinds:
        own = KINDS[next(iter(kinds))]
        raise InputError(
            f"the {name} format is for {own.noun} targets, such as {next(iter(own.presets))}; "
            f"for this one use {', '.join(formats_for(kind))}"
        )


def obstacle(name: str, plan: BasePlan) -> str | None:
    """Gives the reason why the format cannot express this plan at all, or None if it can."""
    require_kind(name, plan.target.kind)
    if loops := plan.schedule.loops:
        if name not in _LOOP_FORMATS:
            return f"it is a loop nest, which only these take: {', '.join(_LOOP_FORMATS)}"
        return "the kernel is Numba's own" if loops.numba and name != "json" else None
    if (plan.graph.dims or plan.graph.updates) and not FORMATS[name].takes_sizes:
        others = ", ".join(other for other, format in FORMATS.items() if format.takes_sizes)
        return (
            f"it has {'a range' if plan.graph.dims else 'updates'}, which only these take: {others}"
        )
    return FORMATS[name].obstacle(plan)


def export(subject: Subject[BasePlan], name: str) -> str:
    """Writes the subject as one text in the named format, or raises InputError if it cannot."""
    if reason := obstacle(name, subject.plan):
        raise InputError(f"the {name} format cannot express this kernel: {reason}")
    if subject.plan.schedule.loops:
        from codegen.exports import loops  # only loops need isl

        return loops.WRITERS[name](subject)
    return FORMATS[name].write(subject)


def export_files(subject: Subject[BasePlan], name: str) -> dict[str, str]:
    """Gives the text of each file of an export, by file name. C and CUDA have a header and a source."""
    require_kind(name, subject.plan.target.kind)
    write = _HEADER_AND_SOURCE.get(name)
    if write and subject.plan.schedule.loops:
        from codegen.exports import loops

        write = None if obstacle(name, subject.plan) else loops.as_header_and_source
    if write:
        header, source = write(subject)
        return {f"{subject.prefix}.h": header, subject.prefix + FORMATS[name].suffix: source}
    return {subject.prefix + FORMATS[name].suffix: export(subject, name)}
