"""Holds the stages that operators build to the same rules and limits as the stages that users type.

The rules and their messages live in the parser alone. One quick pass here shows that a program is
well inside all of them, as nearly all are, and folds its constants. A program that it cannot vouch
for goes to the parser as text, which either accepts it or points at the fault.
"""

import math
from collections.abc import Mapping, Sequence

from tensor_ir import limits
from tensor_ir.errors import WorkloadError
from tensor_ir.expression import (
    GATHER,
    REDUCTIONS,
    Axis,
    Call,
    Const,
    Expr,
    Gather,
    IndexTest,
    Read,
    Reduce,
    extents_of,
    walk,
)
from tensor_ir.index import Index, Wrapped
from tensor_ir.language.folding import canonical_number, folded_call, is_finite_constant
from tensor_ir.language.indices import Shapes
from tensor_ir.language.parser import Listing, parse_program
from tensor_ir.language.printer import print_stage
from tensor_ir.program import Stage
from tilewright_runtime.sizes import is_ranged

# The parser limits the depth of Python's syntax tree. These bound that depth from above.
_LEVELS_PER_CALL = 3  # for `a and b`, which it counts with its operands; other calls take fewer
_LEVELS_PER_INDEX_TERM = 5  # a sum, a coefficient, a sign, a `//` or `%`, and an offset
_LEVELS_PER_LEAF = 8  # a pad, a subscript and its tuple, or a comparison, and a signed number


class _DoubtError(Exception):
    """The program may break a rule."""


def admit_stages(
    stages: Sequence[Stage], input_shapes: Shapes, dims: Mapping[str, int] | None = None
) -> Listing:
    """Gives the stages as the parser would give them, and their text. Raises WorkloadError as it would."""
    shapes, lines = dict(input_shapes), []
    for stage in stages:
        lines.append(print_stage(stage, shapes))
        shapes[stage.name] = stage.shape
    try:
        _require(not is_ranged((dims or {}).values()))
        # This also bounds the operations, each of which takes a character at least.
        _require(len("\n".join(lines)) <= limits.PROGRAM_CHARACTERS)
        screen = _Screen(input_shapes)
        return Listing(tuple(lines), [screen.stage(stage) for stage in stages])
    except _DoubtError:
        _require_whole_dimensions(stages, shapes)
        return parse_program(lines, input_shapes, dims)


def _require_whole_dimensions(stages: Sequence[Stage], shapes: Shapes) -> None:
    """Refuses a gather from a slice of a tensor. Its text would count from the whole tensor's end."""
    nodes = (node for stage in stages for node in walk(stage.body))
    for table, indices in filter(None, map(Gather.of, nodes)):
        if any(shapes[table.tensor][index.dimension] != index.extent for index in indices):
            raise WorkloadError(
                f"only a whole dimension of {table.tensor} can be indexed by a tensor's values"
            )


class _Screen:
    """Folds the constants of one stage after another, and raises _DoubtError near any rule."""

    def __init__(self, input_shapes: Shapes) -> None:
        self._shapes = dict(input_shapes)
        self._stages_and_reductions = 0

    def stage(self, stage: Stage) -> Stage:
        _require(stage.name not in self._shapes and len(stage.axes) <= limits.RANK)
        body = self._value(stage.body, self._bind(stage.axes, {}), 0)
        self._shapes[stage.name] = stage.shape
        return Stage(stage.name, stage.axes, body)

    def _bind(self, axes: tuple[Axis, ...], outer: Mapping[str, int]) -> dict[str, int]:
        """Gives the extents that are in scope inside a stage or a reduction over `axes`."""
        self._stages_and_reductions += 1
        scope = {**outer, **extents_of(axes)}
        _require(
            self._stages_and_reductions <= limits.STAGES
            and len(scope) == len(outer) + len(axes) <= limits.AXES
            and all(axis.extent >= 1 and self._shapes.get(axis.name) != () for axis in axes)
            and math.prod(scope.values()) <= min(limits.POINTS, limits.INDEX_MAGNITUDE)
        )
        return scope

    def _value(self, expr: Expr, scope: Mapping[str, int], depth: int) -> Expr:
        _require(depth + _LEVELS_PER_LEAF <= limits.NESTING)
        match expr:
            case Read():
                return self._read(expr, scope, depth)
            case Const(value):
                _require(not math.isnan(value))
                return Const(canonical_number(value))
            case Call(function, arguments) if function != GATHER:
                parts = tuple([self._value(a, scope, depth + _LEVELS_PER_CALL) for a in arguments])
                _require(function != "pow" or is_finite_constant(parts[1]))
                result = folded_call(function, parts)
                _require(not (isinstance(result, Const) and math.isnan(result.value)))
                return result
            case Reduce(kind, axes, body) if axes and kind in REDUCTIONS:
                inner = self._bind(axes, scope)
                return Reduce(kind, axes, self._value(body, inner, depth + _LEVELS_PER_CALL))
            case IndexTest(_, index):
                _require_small(index, scope, depth)
                return expr
        raise _DoubtError

    def _read(self, read: Read, scope: Mapping[str, int], depth: int) -> Read:
        shape = self._shapes.get(read.tensor)  # a recurrence's own stage is not there yet
        if shape is None or len(shape) != len(read.indices) or math.isnan(read.fill):
            raise _DoubtError
        _require(bool(shape) or read.border is None)
        for index, size in zip(read.indices, shape, strict=True):
            _require_small(index, scope, depth)
            _require(read.border is not None or index.within(size, scope))
        return Read(read.tensor, read.indices, read.border, canonical_number(read.fill))


def _require_small(index: Index, scope: Mapping[str, int], depth: int) -> None:
    """Requires an index to be short, to use only axes in scope, and to have no large part."""
    _require(depth + _LEVELS_PER_LEAF + _LEVELS_PER_INDEX_TERM * index.size <= limits.NESTING)
    _require(_largest_part(index, scope) <= limits.INDEX_MAGNITUDE)


def _largest_part(index: Index, scope: Mapping[str, int]) -> int:
    """Bounds the absolute value of every number and partial result in the index."""
    total = abs(index.offset)
    for atom, coefficient in index.terms:
        if isinstance(atom, str):
            _require(atom in scope)
            total += abs(coefficient) * scope[atom]
        else:
            assert isinstance(atom, Wrapped)
            _require(atom.op != "clamp")  # only the planner's indices have these
            total += abs(coefficient) * (_largest_part(atom.inner, scope) + atom.by)
    return total


def _require(condition: bool) -> None:
    if not condition:
        raise _DoubtError
