"""Exports a Python module for TVM, with the computation in tensor expressions and a schedule in S-TIR.

TVM guards every element of a loop that does not divide, which undoes vectors. So a reduction is
computed over whole tiles, from clamped reads, and only the stage that takes its result is cut to size.
"""

import math
from collections.abc import Iterator

from codegen.exports.definitions import (
    Definition,
    definitions,
    flag_note,
    lost_everywhere,
    reducing_from,
    reshaped,
    results,
    shapes_of,
)
from codegen.exports.even_tiling import Tiling, even_tiling
from codegen.exports.formulas import INFIX, Dialect, identifier, python_number, result_of
from codegen.exports.integers import TypedFormula
from codegen.exports.subject import Subject, filled
from tensor_ir.expression import UNARY_FUNCTIONS
from tensor_ir.plan.formula import Apply, Formula
from tensor_ir.plan.nest import Nest, Plan, PlannedLoop
from tensor_ir.schedule import LoopKind

_USAGE = """
For TVM 0.27. define() gives an IRModule, and schedule(define()) our schedule of it. Its function "pack"
lays the constants out, if there is any to do, and "main" takes the inputs, what was packed, and the outputs.

  run = build({constants})    compiles and packs
  {results} = run({free})    on NumPy arrays

"""
_PRODUCTS = ("mul", "pow", "div")  # what may reach LLVM as a multiply
_TE = Dialect(
    INFIX
    | {name: f"te.{name}({{0}})" for name in UNARY_FUNCTIONS}
    | {dtype: f'({{0}}).astype("{dtype}")' for dtype in ("float32", "float64", "int32", "int64")}
    | {
        "rsqrt": "number(1) / te.sqrt({0})", "relu": "tirx.max({0}, number(0))",
        "maximum": "tirx.max({0}, {1})",
        "minimum": "tirx.min({0}, {1})", "pow": "te.power({0}, {1})", "where": "tirx.Select({0}, {1}, {2})",
        "pad": "tirx.if_then_else({0}, {1}, {2})",  # in a Select, TVM would drop the clamps and read outside
        "eq": "tirx.EQ({0}, {1})", "ne": "tirx.NE({0}, {1})", "and": "te.all({0}, {1})",
        "or": "te.any({0}, {1})",
        "not": "tirx.Not({0})", "index": "integer({0}).astype(DTYPE)", "integer": "integer({0})",
        "within": "te.all({0} >= 0, {0} < {1})", "index_div": "(({0}) // {1})", "index_mod": "(({0}) % {1})",
        "index_clamp": "tirx.max(tirx.min({0}, {2}), 0)", "whole": 'tirx.const({0}, "{1}")',
        "position": "tirx.max(tirx.min(tirx.Select({0} < 0, {0} + {1}, {0}), {2}), 0)",
    },
    lambda value: f"number({python_number(value)})",
    "{} = {}",
)  # fmt: skip


def _annotation(loop: PlannedLoop) -> str:
    """Gives a loop's kind as the module's `annotate` takes it."""
    if not loop.reduces:
        return loop.kind.value
    return "reduce unroll" if loop.kind is LoopKind.UNROLL else "reduce"


def _owner_name(pack: Nest) -> str:
    """Gives the stage whose operand a pack copies. The pack's own name is `<stage>.pack<n>`."""
    return pack.name.rpartition(".")[0]


class _Writer:
    """Writes the lines of the module's `define` and `schedule` functions.

    A reduction is two tensors there: `<stage>_whole` over whole tiles, and the result that is cut from
    it.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._shapes, self.definitions = plan, shapes_of(plan), definitions(plan)
        self.tilings = {d.nest.name: even_tiling(d) for d in self.definitions if not d.nest.is_pack}
        # A panel has a dimension for each loop of its consumer that walks it.
        self._panels = {
            d.nest.name: [
                loop for loop in self._owner(d.nest).loops if loop.axis in d.axes and loop.trips > 1
            ]
            for d in self.definitions
            if d.nest.is_pack
        }

    def _owner(self, pack: Nest) -> Tiling:
        return self.tilings[_owner_name(pack)]

    def _order(self, stage: str) -> list[str]:
        """Gives a stage's axes in the order of its block's loops.

        A reduction's vector axis is the last of those not reduced, so that its totals stay in
        registers.
        """
        own, loops = self._plan.graph.stage[stage], self.tilings[stage].loops
        vector = [loop.axis for loop in loops if loop.kind is LoopKind.VECTOR and own.reducer]
        spatial = sorted((axis.name for axis in own.axes), key=lambda axis: axis in vector)
        return [*spatial, *(axis.name for axis in own.reduced)]

    def _total(self, stage: str, indices: list[str]) -> str:
        """Spells an element of a reduction's whole tensor, given indices in the stage's own order."""
        at = dict(zip(self._plan.graph.stage[stage].extents, indices, strict=False))
        return (
            f"{identifier(stage)}_whole({', '.join(at[a] for a in self._order(stage) if a in at)})"
        )

    def _is_laid_out(self, definition: Definition) -> bool:
        """Tells whether a pack's panel has a dimension for each loop, and is not just row-major.

        That needs an owner at the root. In a placed producer, tiles do not start at multiples of their
        size.
        """
        (owner,) = (d for d in self.definitions if d.nest.name == _owner_name(definition.nest))
        return owner.consumer is None and bool(self._panels[definition.nest.name])

    def _function(
        self, name: str, axes: list[str], nest: Nest, formula: Formula, first: list[str]
    ) -> Iterator[str]:
        """Writes the function that computes one element of a nest's formula or epilogue.

        `first` are its opening lines, and its `return` is left to the caller.
        """
        is_epilogue = formula is nest.epilogue
        panels = {
            d.nest.name: d for d in self.definitions if d.nest.is_pack and self._is_laid_out(d)
        }

        def load(tensor: str, indices: list[str]) -> str:
            if tensor in panels:
                indices = [
                    f"at_{identifier(p.axis)} // {p.step} % {p.trips}" for p in self._panels[tensor]
                ]
            if is_epilogue and tensor == nest.name:
                return self._total(tensor, indices)
            return f"{identifier(tensor)}({', '.join(indices)})"

        yield f"def {name}({', '.join(axes)}):"
        yield from (f"    {line}" for line in first)
        is_summed = nest.reducer == "sum" and not is_epilogue
        typed = TypedFormula(self._plan, nest, formula)
        fused = len(formula.steps) - 1 if is_summed and formula.factors else None
        for number, line in typed.lines(_TE, self._shapes, load).items():
            yield f"    {line}"
            step = formula.steps[number]
            is_product = isinstance(step, Apply) and step.function in _PRODUCTS
            if is_product and number != fused and typed.dtypes[number] == self._plan.graph.dtype:
                yield f"    v{number} = rounded(v{number})"

    def define(self, definition: Definition) -> Iterator[str]:
        """Yields the lines that define the tensor which a nest writes."""
        nest, name = definition.nest, identifier(definition.nest.write.tensor)
        axes, shape, first = list(map(identifier, definition.axes)), definition.shape, []
        formula: Formula | None = nest.formula
        if nest.is_pack and self._is_laid_out(definition):
            levels = self._panels[nest.name]
            axes = [f"level{n}" for n in range(len(levels))]
            shape = tuple(loop.trips for loop in levels)
            first = [self._axis_from_levels(nest, axis) for axis in definition.axes]
        elif not nest.is_pack:
            first = [f"at_{axis} = {axis}" for axis in axes]
        if nest.reducer:
            yield from self._reduction(definition)
            formula = nest.epilogue
        if formula:
            yield from self._function(f"{name}_element", axes, nest, formula, first)
            yield f"    return {result_of(formula)}"
            yield f'{name} = te.compute({shape}, {name}_element, "{name}")'
        else:
            total = self._total(nest.name, axes)
            yield f'{name} = te.compute({shape}, lambda {", ".join(axes)}: {total}, "{name}")'

    def _axis_from_levels(self, pack: Nest, axis: str) -> str:
        """Gives the line that works an axis out from a panel's dimensions, clamped at its end."""
        levels = self._panels[pack.name]
        terms = [f"level{n} * {loop.step}" for n, loop in enumerate(levels) if loop.axis == axis]
        place = " + ".join(terms) or "0"
        if math.prod(loop.trips for loop in levels if loop.axis == axis) > pack.extents[axis]:
            place = f"tirx.min({place}, {pack.extents[axis] - 1})"
        return f"{identifier(axis)} = {place}"

    def _reduction(self, definition: Definition) -> Iterator[str]:
        """Yields the lines that define a reduction over whole tiles."""
        nest, extents = definition.nest, self.tilings[definition.nest.name].extents
        name = f"{identifier(nest.name)}_whole"
        axes = self._order(nest.name)[: len(definition.axes)]
        first = [
            f'{identifier(a)} = at_{identifier(a)} = te.reduce_axis((0, {extents[a]}), "{identifier(a)}")'
            for a in definition.reduced
        ]
        for axis in axes:
            own, last = identifier(axis), nest.extents[axis] - 1
            first.append(
                f"{own} = "
                + (f"tirx.min(at_{own}, {last})" if extents[axis] > last + 1 else f"at_{own}")
            )
        yield from self._function(
            f"{name}_element",
            [f"at_{identifier(a)}" for a in axes],
            nest,
            nest.formula,
            first,
        )
        yield (
            f"    return te.{nest.reducer}({result_of(nest.formula)}, "
            f"[{', '.join(map(identifier, definition.reduced))}])"
        )
        yield f'{name} = te.compute({tuple(extents[a] for a in axes)}, {name}_element, "{name}")'

    def schedule(self, definition: Definition) -> Iterator[str]:
        """Yields the lines that place and tile a nest. Its consumer must have been scheduled first."""
        nest, name = definition.nest, identifier(definition.nest.write.tensor)
        block = f"{identifier(nest.name)}_whole" if nest.reducer else name
        if definition.consumer and not definition.consumer.is_pack:
            consumer = identifier(definition.consumer.name)
            yield from (
                f'place(sch, "{own}", {consumer}_loops[:{definition.depth}])'
                for own in dict.fromkeys([name, block])
            )
        if nest.is_pack:
            yield (
                f'copy_loops(sch, "{name}", '
                f"is_parallel={definition.consumer is None and self._plan.schedule.threads > 1})"
            )
            return
        loops, order = self.tilings[nest.name].loops, self._order(nest.name)
        listed = ", ".join(f"({order.index(loop.axis)}, {loop.trips})" for loop in loops)
        yield f'{identifier(nest.name)}_loops = tile(sch, "{block}", {len(order)}, [{listed}])'
        if nest.reducer:
            depth = reducing_from(nest) if definition.consumer is None else 0
            yield (
                f'take_result(sch, "{name}", {identifier(nest.name)}_loops[:{depth}],'
                f" {self._plan.target.lanes(self._plan.graph.dtype)})"
            )

    def finish(self, definition: Definition) -> Iterator[str]:
        """Yields the line that gives a nest's loops their kinds, once every nest has been placed."""
        nest = definition.nest
        if not nest.is_pack:
            loops = self.tilings[nest.name].loops
            kinds = [_annotation(loop) for loop in loops]
            block = (
                f"{identifier(nest.name)}_whole" if nest.reducer else identifier(nest.write.tensor)
            )
            yield f'reductions += annotate(sch, "{block}", {identifier(nest.name)}_loops, {kinds})'


def as_module(subject: Subject[Plan]) -> str:
    """Fills in `tvm.py.txt` with the plan's definitions and their schedule."""
    plan = subject.plan
    writer, graph = _Writer(plan), plan.graph
    parts = {
        "pack": [d for d in writer.definitions if d.is_constant],
        "main": [d for d in writer.definitions if not d.is_constant],
    }
    used = {read.tensor for d in parts["main"] for read in d.nest.reads}
    packed = [identifier(d.nest.write.tensor) for d in parts["pack"] if d.nest.write.tensor in used]
    inputs = [subject.parameters[name].name for name in subject.names("in")]
    outputs = [identifier(tensor.name) for tensor in results(subject)]
    held = {n: "uint8" if graph.dtypes[n] == "bool" else graph.dtypes[n] for n in inputs}
    define = [
        f'{n} = te.placeholder({graph.shapes[n]}, "{held[n]}", "{subject.parameter_of[n]}")'
        for n in inputs
    ] + ["functions = {}"]
    schedule = []
    for function, own in parts.items():
        if not own:
            continue
        define += [line for definition in own for line in writer.define(definition)]
        if function == "pack":
            constants = [subject.parameters[name].name for name in subject.packed_from]
            define.append(
                f'functions["pack"] = function("pack", [{", ".join(constants + packed)}])'
            )
            define += [f'{n} = te.placeholder({n}.shape, {n}.dtype, "{n}")' for n in packed]
        schedule.append(f'sch.work_on("{function}")')
        schedule += [line for definition in reversed(own) for line in writer.schedule(definition)]
        schedule += [line for definition in own for line in writer.finish(definition)]
        schedule.append("start_reductions(sch, reductions)")
    define.append(f'functions["main"] = function("main", [{", ".join(inputs + packed + outputs)}])')
    constants = [name for name in subject.names("in") if subject.parameters[name].constant]
    free = [name for name in subject.names("in") if name not in constants]
    lost = _lost(plan, writer)
    usage = (
        _USAGE.format(
            constants=", ".join(constants),
            free=", ".join(free),
            results=", ".join(subject.names("out")),
        )
        + reshaped(subject)
        + flag_note(plan)
    )
    return subject.heading("#", usage, lost) + filled(
        "tvm.py.txt",
        dtype=graph.dtype,
        target=repr(_target(plan)),
        define="\n    ".join(define),
        schedule="\n    ".join(schedule),
        constants=", ".join(constants),
        free=", ".join(free),
        packed_from=_tensors(subject, subject.packed_from),
        packed_count=len(packed),
        inputs=_tensors(subject, subject.names("in")),
        output_shapes=repr([(graph.shapes[t.name], t.shape, t.dtype) for t in results(subject)]),
        has_flag=bool(graph.fault),
    )


def _lost(plan: Plan, writer: _Writer) -> list[str]:
    """Lists what the module does not express."""
    lost = list(lost_everywhere(plan))
    if any(tiling.is_adjusted for tiling in writer.tilings.values()):
        lost.append("steps that do not divide; they are the nearest that do")
    if any(d.nest.space.vector and d.nest.space.vector.reduces for d in writer.definitions):
        lost.append("vectors along a reduced axis")
    return lost


def _tensors(subject: Subject[Plan], names: list[str]) -> str:
    """Writes the code that checks these parameters' arrays, and turns them into TVM's tensors."""
    shapes = subject.plan.graph.shapes
    return ", ".join(
        f'tensor(checked("{name}", {name}, {t.shape}, "{t.dtype}"), {shapes[t.name]})'
        for name, t in subject.parameters.items()
        if name in names
    )


def _target(plan: Plan) -> dict[str, object]:
    """Describes the plan's target as TVM's `Target` takes it."""
    target = plan.target
    features = [f"+{feature}" for feature in target.features]
    return {
        "kind": "llvm",
        "mtriple": f"{target.architecture}-linux-gnu",
        "mcpu": target.cpu,
        "mattr": features,
    }
