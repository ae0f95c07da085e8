"""Exports a Python module for Halide.

Each nest becomes a Func, and a reduction has a second one, `<stage>_total`, that accumulates. The
module's `tile` and `place`, from `halide.py.txt`, turn a list of loops into Halide's directives.
"""

from collections.abc import Iterator, Sequence

from codegen.exports.definitions import (
    Definition,
    definitions,
    flag_note,
    lost_everywhere,
    reducing_from,
    register_tile,
    reshaped,
    results,
    shapes_of,
)
from codegen.exports.formulas import INFIX, Dialect, identifier, python_number, result_of
from codegen.exports.integers import TypedFormula, constant
from codegen.exports.subject import Subject, filled
from tensor_ir.plan.formula import Formula
from tensor_ir.plan.nest import Nest, Plan, PlannedLoop

_USAGE = """
For Halide's Python bindings. define() gives the scheduled Pipeline and its ImageParams.

  run = build()    compiles it for this machine
  {results} = run({inputs})    on NumPy arrays

"""
_HALIDE = Dialect(
    INFIX
    | {name: f"hl.{name}({{0}})" for name in ("log", "sqrt", "tanh", "abs", "floor", "sin", "cos")}
    | {
        "rsqrt": "number(1) / hl.sqrt({0})", "sigmoid": "number(1) / (number(1) + exp(-{0}))",
        "relu": "hl.max({0}, number(0))", "maximum": "hl.max({0}, {1})", "minimum": "hl.min({0}, {1})",
        "pow": "hl.pow({0}, {1})", "and": "({0} & {1})", "or": "({0} | {1})",
        "where": "select({0}, {1}, {2})",
        "not": "hl.logical_not({0})", "index": "hl.cast(TYPE, hl.i32({0}))", "integer": "hl.i32({0})",
        "within": "(({0} >= 0) & ({0} < {1}))", "index_div": "(({0}) / {1})", "index_mod": "(({0}) % {1})",
        "index_clamp": "hl.clamp({0}, 0, {2})", "float32": "hl.f32({0})", "float64": "hl.cast(TYPE, {0})",
        "int32": "hl.i32({0})", "int64": "hl.i64({0})", "whole": 'whole({0}, "{1}")',
        "position": "hl.clamp(hl.select({0} < 0, {0} + {1}, {0}), 0, {2})",
        "exp": "exp({0})", "erf": "hl.cast(TYPE, hl.erf(hl.f32({0})))",
    },
    lambda value: f"number({python_number(value)})",
    "{} = {}",
)  # fmt: skip
_STARTS = {"sum": 0.0, "max": -float("inf"), "min": float("inf")}
_COMBINED = {"sum": "{0} + {1}", "max": "hl.max({0}, {1})", "min": "hl.min({0}, {1})"}


def _at(tensor: str, indices: Sequence[str]) -> str:
    """Spells an element of a Func. Halide lists dimensions innermost first."""
    return f"{identifier(tensor)}[{', '.join(reversed(indices)) or '()'}]"


def _shifting(definition: Definition) -> list[str]:
    """Gives the axes along which a tile at the edge moves back inside.

    That keeps the tile whole, and does some work twice.
    """
    nest = definition.nest
    return [
        a
        for a in definition.axes
        if definition.consumer is None and 1 < register_tile(nest, a) <= nest.extents[a]
    ]


def _stays_rolled(definition: Definition) -> bool:
    """Tells whether a nest's unrolled loops must be left as loops.

    Halide 21 gives wrong results, or crashes, where a guarded vector is also unrolled.
    """
    space = definition.nest.space
    if not (space.vector and space.unrolled) or space.vector.axis in _shifting(definition):
        return False
    lengths, tile = (
        space.tile_lengths[space.vector.axis],
        register_tile(definition.nest, space.vector.axis),
    )
    return definition.consumer is not None or any(length != tile for length in lengths)


def _listed(definition: Definition, loops: list[PlannedLoop]) -> str:
    """Spells loops as the list of `(axis, trips, kind)` that the module's `tile` takes."""
    space, items = definition.nest.space, []
    for loop in loops:
        kind = "rolled" if loop in space.unrolled and _stays_rolled(definition) else loop.kind
        trips = space.lanes if loop is space.vector else loop.trips
        items.append(f'({identifier(loop.axis)}, {trips}, "{kind}")')
    return f"[{', '.join(items)}]"


class _Writer:
    """Writes the lines of the module's `define` function."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._shapes = plan, shapes_of(plan)

    def _lines(self, nest: Nest, formula: Formula) -> list[str]:
        """Writes the formula so that Halide rounds each step, and a stage has the same bits everywhere.

        Only the product that a sum adds up is left free, so that it becomes a fused multiply-add.
        An epilogue's read of its reduction is one of the total.
        """
        is_epilogue = formula is nest.epilogue

        def load(tensor: str, indices: list[str]) -> str:
            return _at(
                f"{tensor}_total" if is_epilogue and tensor == nest.name else tensor, indices
            )

        typed = TypedFormula(self._plan, nest, formula)
        lines = list(typed.lines(_HALIDE, self._shapes, load).values())
        result = result_of(formula)
        if nest.reducer == "sum" and not is_epilogue and formula.factors:
            product = " * ".join(f"hl.strict_float(v{step})" for step in formula.factors)
            return [*lines[:-1], f"{result} = {product}"]
        return [*lines, f"{result} = hl.strict_float({result})"]

    def define(self, definition: Definition) -> Iterator[str]:
        """Yields the lines that define a nest's Funcs and tile their loops."""
        nest, axes = definition.nest, list(map(identifier, definition.axes))
        yield from (f'{axis} = hl.Var("{axis}")' for axis in axes)
        name, result = identifier(nest.write.tensor), result_of(nest.formula)
        if nest.reducer:
            total = f"{identifier(nest.name)}_total"
            element = _at(
                total, [identifier(axis.name) for axis in self._plan.graph.stage[nest.name].axes]
            )
            ranges = ", ".join(
                f"(0, {nest.extents[axis]})" for axis in reversed(definition.reduced)
            )
            yield f'{total}, {total}_over = hl.Func("{total}"), hl.RDom([{ranges}])'
            yield from (
                f"{identifier(a)} = {total}_over[{n}]"
                for n, a in enumerate(reversed(definition.reduced))
            )
            start = constant(_HALIDE, _STARTS[nest.reducer], self._plan.graph.dtypes[nest.name])
            yield f"{element} = {start}"
            yield from self._lines(nest, nest.formula)
            if nest.formula.axes[-1].isdisjoint(definition.reduced):
                # Halide reduces only over a domain that the term mentions.
                yield f"{result} = hl.select({total}_over[0] >= 0, {result}, {start})"
            yield f"{element} = {_COMBINED[nest.reducer].format(element, result)}"
            result = element
            if nest.epilogue:
                yield from self._lines(nest, nest.epilogue)
                result = result_of(nest.epilogue)
        else:
            yield from self._lines(nest, nest.formula)
        yield f'{name} = hl.Func("{name}")'
        yield f"{_at(name, axes)} = {result}"
        yield from self._schedule(definition)

    def _schedule(self, definition: Definition) -> Iterator[str]:
        """Yields the lines that tile a nest's Func, and that place and tile its total if it reduces."""
        nest, name = definition.nest, identifier(definition.nest.write.tensor)
        loops = [loop for loop in nest.space.loops if not loop.reduces]
        if definition.consumer is None:
            yield from (
                f"{name}.bound({identifier(a)}, 0, {nest.extents[a]})" for a in definition.axes
            )
        shifting = ", ".join(map(identifier, _shifting(definition)))
        yield f"{name}_loops = tile({name}, {_listed(definition, loops)}, [{shifting}])"
        if nest.reducer:
            total, depth = f"{identifier(nest.name)}_total", reducing_from(nest)
            inner = list(nest.space.loops[depth:])
            yield f"place({total}, {name}, {name}_loops[:{depth}])"
            yield f"tile({total}, {_listed(definition, [loop for loop in inner if not loop.reduces])})"
            yield f"{total}_loops = tile({total}.update(), {_listed(definition, inner)})"

    def place(self, definition: Definition) -> str:
        """Gives the line that computes a Func at the root, or at a loop of its consumer."""
        name, consumer = identifier(definition.nest.write.tensor), definition.consumer
        if consumer is None:
            return f"{name}.compute_root()"
        outer = identifier(consumer.write.tensor)
        if consumer.reducer and definition.depth > reducing_from(consumer):
            total = f"{identifier(consumer.name)}_total"
            return f"place({name}, {total}, {total}_loops[:{definition.depth - reducing_from(consumer)}])"
        return f"place({name}, {outer}, {outer}_loops[:{definition.depth}])"


def _lost(plan: Plan, defined: list[Definition]) -> list[str]:
    """Lists what the module does not express."""
    lost = list(lost_everywhere(plan))
    lost.append("infinities, which Halide assumes away; the largest finite numbers stand in")
    if any(map(_stays_rolled, defined)):
        lost.append("unrolling a tile whose vectors may be cut at an edge")
    if plan.bind:
        lost.append("packing the constants only once; each call does it")
    if any(definition.nest.is_pack for definition in defined):
        lost.append("the layout of panels; they are row-major")
    return lost


def as_module(subject: Subject[Plan]) -> str:
    """Fills in `halide.py.txt` with the plan's definitions and their schedule."""
    plan = subject.plan
    writer, graph, defined = _Writer(plan), plan.graph, definitions(plan)
    inputs, outputs = [subject.parameters[name] for name in subject.names("in")], results(subject)
    lines = [
        f'{t.name} = image("{subject.parameter_of[t.name]}", {graph.shapes[t.name]}, "{t.dtype}")'
        for t in inputs
    ]
    lines += [line for definition in defined for line in ("", *writer.define(definition))]
    lines += ["", *map(writer.place, defined)]
    read = {read.tensor for definition in defined for read in definition.nest.reads}
    funcs = [("copy({})" if t.name in read else "{}").format(identifier(t.name)) for t in outputs]
    lost = _lost(plan, defined)
    usage = (
        _USAGE.format(
            inputs=", ".join(subject.names("in")), results=", ".join(subject.names("out"))
        )
        + reshaped(subject)
        + flag_note(plan)
    )
    return subject.heading("#", usage, lost) + filled(
        "halide.py.txt",
        dtype=graph.dtype,
        bits=graph.dtype.removeprefix("float"),
        define="\n".join(f"    {line}".rstrip() for line in lines),
        images=", ".join(tensor.name for tensor in inputs),
        funcs=", ".join(funcs),
        inputs=", ".join(subject.names("in")),
        arrays=", ".join(
            f'checked("{subject.parameter_of[t.name]}", {subject.parameter_of[t.name]}, {t.shape}, '
            f'"{t.dtype}").reshape({graph.shapes[t.name]})'
            for t in inputs
        ),
        output_shapes=repr([(graph.shapes[t.name], t.shape, t.dtype) for t in outputs]),
        has_flag=bool(graph.fault),
    )
