"""Prints a plan as an indented loop nest, in the caller's names."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from tensor_ir.byte_sizes import format_bytes
from tensor_ir.canonical import Labels
from tensor_ir.expression import Call, Expr, Read, Reduce, text
from tensor_ir.graph import Graph
from tensor_ir.plan.formula import Apply, Formula
from tensor_ir.plan.nest import BasePlan, Buffer, Loops, Nest, Storage
from tensor_ir.schedule import LoopKind
from tensor_ir.softmax import SOFTMAX_REDUCERS

_UPDATES = {"sum": "+=", "max": "max=", "min": "min="} | {r: f"{r}=" for r in SOFTMAX_REDUCERS}
_MAX_NESTED_STEPS = 16  # a longer expression is broken up with temporaries
_MAX_PRINTED_STEPS = 40  # a longer formula is only summarised


def format_plan(plan: BasePlan, labels: Labels) -> str:
    """Writes the loop nest that `Kernel.loop_nest` and `tilewright explain` show."""
    if not plan.pieces:
        return "\n".join(_plan_lines(plan, labels))
    lines = []
    for number, (up_to, own) in enumerate(plan.pieces):
        tests = " and ".join(f"{labels.tensor(name)} <= {limit}" for name, limit in up_to)
        lines += [
            f"{'elif' if number else 'if'} {tests}:",
            *_indented(iter(_plan_lines(own, labels)), 1),
        ]
    return "\n".join([*lines, "else:", *_indented(iter(_plan_lines(plan, labels)), 1)])


def _plan_lines(plan: BasePlan, labels: Labels) -> list[str]:
    lines = []
    for title, launches in (("once, in bind:", plan.bind), ("on each call:", plan.run)):
        if launches and plan.bind:
            lines.append(title)
        for launch in launches:
            lines += _indented(_launch_lines(plan, launch, labels), 1 if plan.bind else 0)
    return lines


def format_graph(graph: Graph) -> str:
    """Writes the stages after rewriting, with the ids that a schedule uses."""
    lines = []
    for stage in graph.stages:
        axes = ",".join(axis.text() for axis in stage.axes)
        body = Reduce(stage.reducer, stage.reduced, stage.body) if stage.reducer else stage.body
        lines.append(f"{stage.name}[{axes}] = {text(body)}")
    return "\n".join(lines)


def _indented(lines: Iterator[str], depth: int) -> Iterator[str]:
    return ("  " * depth + line for line in lines)


def _launch_lines(plan: BasePlan, launch: Nest, labels: Labels) -> Iterator[str]:
    if note := plan.launch_note(launch):
        yield f"# {note}"
    yield from _nest_lines(plan, launch, labels)


def _nest_lines(plan: BasePlan, nest: Nest, labels: Labels) -> Iterator[str]:
    """Gives one nest with those placed inside it. Loops of one trip are left out."""
    label = partial(labels.within, nest.name)
    buffer, space = plan.buffers[nest.write.tensor], nest.space
    if nest.is_pack:
        *steps, source = _formula_lines(nest.formula, label)
        yield from steps
        yield f"{label(buffer.name)} = pack {source} as {_layout(nest, buffer, label)}"
        return
    if buffer.storage is not Storage.ARGUMENT:
        yield f"buffer {label(buffer.name)}{_layout(nest, buffer, label)}"
    if notes := list(_memory_notes(nest)):
        yield f"# {label(buffer.name)}: {', '.join(notes)}"
    written = text(nest.write, label)
    indent = tile_indent = 0
    for depth in range(len(space.loops) + 1):
        for child in (child for at, child in nest.children if at == depth):
            yield from _indented(_nest_lines(plan, child, labels), indent)
        if nest.reducer and depth == space.tile_depth:
            tile_indent = indent
            yield "  " * indent + f"acc = {plan.accumulator_note(nest, written)}"
        if depth < len(space.loops) and space.loops[depth].trips > 1:
            yield "  " * indent + _loop_line(space, depth, label, plan.schedule.threads)
            indent += 1
    target = f"acc {_UPDATES[nest.reducer]}" if nest.reducer else f"{written} ="
    yield from _indented(_assignment(target, nest.formula, label), indent)
    if nest.epilogue:
        lines = _assignment(f"{written} =", nest.epilogue, label, accumulated=nest.name)
        yield from _indented(lines, tile_indent)
    elif nest.reducer:
        yield "  " * tile_indent + f"{written} = acc"


def _memory_notes(nest: Nest) -> Iterator[str]:
    if nest.fresh_share < 1:
        yield "rolling buffer"
    if nest.memory.stream:
        yield "streaming stores"
    if nest.memory.prefetch_bytes:
        yield f"prefetch {nest.memory.prefetch_bytes} bytes ahead"


def _loop_line(space: Loops, depth: int, label: Callable[[str], str], threads: int) -> str:
    loop = space.loops[depth]
    kind = {LoopKind.SERIAL: "for", LoopKind.PARALLEL: f"parallel({threads})"}.get(
        loop.kind, loop.kind
    )
    step = f" by {loop.step}" if loop.step > 1 else ""
    if loop.axis in space.ranged:
        return f"{kind} {label(loop.axis)} over at most {loop.lengths[0]}{step}:"
    edges = f"  # {' or '.join(map(str, loop.lengths[1:]))} at the edge" if loop.lengths[1:] else ""
    return f"{kind} {label(loop.axis)} over {loop.lengths[0]}{step}:{edges}"


def _layout(nest: Nest, buffer: Buffer, label: Callable[[str], str]) -> str:
    axes = [index.text(label) for index in nest.write.indices]
    levels = ", ".join(f"{axes[level.dimension]}:{level.tiles}" for level in buffer.levels)
    notes = [format_bytes(buffer.size_bytes)]
    if buffer.storage is Storage.REGISTERS:
        notes.append("in registers")
    if buffer.copies > 1:
        notes.append(f"{buffer.copies} buffers")
    if buffer.swizzle:
        notes.append("swizzled")
    return f"[{levels}]  # {', '.join(notes)}"


def _assignment(
    target: str, formula: Formula, label: Callable[[str], str], accumulated: str = ""
) -> Iterator[str]:
    *steps, result = _formula_lines(formula, label, accumulated)
    yield from steps
    yield f"{target} {result}"


def _formula_lines(
    formula: Formula, label: Callable[[str], str], accumulated: str = ""
) -> list[str]:
    """Gives lines that name the shared steps, and then the result's expression."""
    if len(formula.steps) > _MAX_PRINTED_STEPS:
        sources = ", ".join(dict.fromkeys(label(read.tensor) for read in formula.reads))
        return [f"<{len(formula.steps)} steps on {len(formula.reads)} elements of {sources}>"]
    uses = Counter(n for step in formula.steps if isinstance(step, Apply) for n in step.arguments)
    lines: list[str] = []
    values: list[tuple[Expr, int]] = []  # with the number of steps in each
    for number, step in enumerate(formula.steps):
        if not isinstance(step, Apply):
            is_result = isinstance(step, Read) and step.tensor == accumulated
            values.append((Read("acc", ()) if is_result else step, 0))
            continue
        value: Expr = Call(step.function, tuple(values[n][0] for n in step.arguments))
        size = 1 + sum(values[n][1] for n in step.arguments)
        if uses[number] > 1 or (uses[number] and size > _MAX_NESTED_STEPS):
            lines.append(f"t{len(lines)} = {text(value, label)}")
            value, size = Read(f"t{len(lines) - 1}", ()), 0
        values.append((value, size))
    return [*lines, text(values[-1][0], label)]
