"""Spells the integer steps of a formula, gathers among them, for TVM and Halide.

Those languages index a tensor by its dimensions, so a gather's offset is taken apart again:

    displaced(E[0,j], position(ids[i], 1000) * 64)   becomes   E[position(ids[i], 1000), j]
"""

import math
from collections.abc import Iterator

from codegen.exports.definitions import RECURRENCE
from codegen.exports.formulas import Dialect, Load, Shapes
from tensor_ir.dtypes import arithmetic_dtype
from tensor_ir.expression import (
    CASTS,
    COMPARISONS,
    DISPLACED,
    NIBBLE,
    POSITION,
    Const,
    IndexValue,
    Read,
)
from tensor_ir.plan.formula import Apply, Formula, Step
from tensor_ir.plan.nest import BasePlan, Nest
from tilewright_runtime.tensors import INTEGER_RANGES, INTEGERS

_COMPUTED = ("int32", "int64")  # the integers that arithmetic is done in
_UNTYPED = (*COMPARISONS, "and", "or", "not")  # these give a condition, and no number


def cpu_rewrite_obstacle(plan: BasePlan) -> str | None:
    """Names the rewrite of a plan that only our own lowering understands, if it has one."""
    if not plan.graph.is_for_cpus:
        return None
    return f"its schedule has the rewrite {plan.schedule.rewrites[-1]}, which this export lacks"


def typed_obstacle(plan: BasePlan) -> str | None:
    """Gives the reason why TVM and Halide cannot express this plan, or None if they can."""
    graph = plan.graph
    if any(stage.dependences for stage in graph.stages):
        return RECURRENCE
    if others := sorted(graph.used_dtypes - {graph.dtype, *INTEGERS}):
        return f"it has {others[0]} values, and this export's floats are all float32 or all float64"
    if reason := cpu_rewrite_obstacle(plan):
        return reason
    nests = (nest for launch in plan.bind + plan.run for nest in launch.walk())
    typed = (TypedFormula(plan, n, f) for n in nests for f in (n.formula, n.epilogue) if f)
    return next((reason for formula in typed for reason in formula.obstacles()), None)


def constant(dialect: Dialect, value: float, dtype: str) -> str:
    """Spells a constant of a dtype. An integer is the nearest that the dtype can hold."""
    if dtype not in INTEGERS:
        return dialect.number(value)
    least, most = INTEGER_RANGES[dtype]
    return dialect.functions["whole"].format(round(min(max(value, least), most)), dtype)


def _converted(dialect: Dialect, value: str, source: str, target: str) -> str:
    """Spells a conversion between the dtypes of arithmetic. It saturates from int64 to int32."""
    if (source, target) == ("int64", "int32"):
        for extreme, end in zip(("maximum", "minimum"), INTEGER_RANGES[target], strict=True):
            value = dialect.functions[extreme].format(value, constant(dialect, end, source))
    return value if source == target else dialect.functions[target].format(value)


class TypedFormula:
    """A typed formula is a nest's formula or its epilogue, with the dtype of every step."""

    def __init__(self, plan: BasePlan, nest: Nest, formula: Formula) -> None:
        self._formula, self._steps, self._float = formula, formula.steps, plan.graph.dtype
        self._stored = plan.graph.dtypes | {name: b.dtype for name, b in plan.buffers.items()}
        self.dtypes: list[str] = []
        for step in formula.steps:
            self.dtypes.append(self._dtype_of(step))
        is_written = formula is (nest.epilogue or nest.formula) and not nest.is_pack
        self._written = self._stored[nest.write.tensor] if is_written else self.dtypes[-1]

    def _dtype_of(self, step: Step) -> str:
        match step:
            case Read():
                return arithmetic_dtype(self._stored[step.tensor], self._float)
            case Apply(function, _) if function in CASTS:
                return function
            case Apply(function, arguments) if function not in _UNTYPED:
                return self.dtypes[arguments[function == "where"]]
        return self._float

    def obstacles(self) -> Iterator[str]:
        """Yields what stops the formula being spelt."""
        conversions = []
        for step, dtype in zip(self._steps, self.dtypes, strict=True):
            if isinstance(step, Apply) and dtype in INTEGERS:
                first = step.arguments[0]
                if step.function == "pow":
                    yield "it raises an integer to a power"
                elif step.function == NIBBLE:
                    yield "it unpacks nibbles"
                elif step.function in CASTS and not self._is_whole(self._steps[first], dtype):
                    conversions.append((self.dtypes[first], dtype))
        for source, target in [*conversions, (self.dtypes[-1], self._written)]:
            if target in INTEGERS and not (source in _COMPUTED and target in _COMPUTED):
                yield f"it converts {source} values to {target}"

    def _is_whole(self, step: Step, dtype: str) -> bool:
        """Tells whether a step is an index or a number, and so can be spelt straight in `dtype`."""
        is_number = isinstance(step, Const) and not math.isnan(step.value)
        return dtype in _COMPUTED and (is_number or isinstance(step, IndexValue))

    def lines(self, dialect: Dialect, shapes: Shapes, load: Load) -> dict[int, str]:
        """Gives the assignment of each step by its position, as `Dialect.lines` does for floats."""

        def widened(tensor: str, indices: list[str]) -> str:
            element, dtype = load(tensor, indices), self._stored[tensor]
            if dtype not in INTEGERS or dtype in _COMPUTED:
                return element
            element = dialect.functions["int32"].format(element)
            # As in NumPy, any byte but 0 is true.
            return dialect.functions["minimum"].format(element, 1) if dtype == "bool" else element

        numbers = (n for n in range(len(self._steps)) if n not in self._formula.tables)
        texts = {number: self._text(dialect, number, shapes, widened) for number in numbers}
        last = len(self._steps) - 1
        texts[last] = _converted(dialect, texts[last], self.dtypes[last], self._written)
        return {n: dialect.assignment.format(f"v{n}", text) for n, text in texts.items()}

    def _text(self, dialect: Dialect, number: int, shapes: Shapes, load: Load) -> str:
        """Spells the value of one step."""
        dtype, spelt = self.dtypes[number], dialect.functions
        typed = dialect._replace(number=lambda value: constant(dialect, value, dtype))
        match self._steps[number]:
            case Apply(function, (table, offset)) if function == DISPLACED:
                moved = self._moved(dialect, offset, shapes, load)
                return typed.step(self._formula, table, shapes, moved)
            case Apply(function, (given, extent)) if function == POSITION:
                size = self._number(extent)
                return spelt[function].format(f"v{given}", size, size - 1)
            case Apply(function, (only,)) if function in CASTS and dtype in INTEGERS:
                match self._steps[only]:
                    case Const(value):
                        return typed.number(value)
                    case IndexValue(index):
                        return spelt[dtype].format(spelt["integer"].format(dialect.position(index)))
                return _converted(dialect, f"v{only}", self.dtypes[only], dtype)
            case Apply("relu", (only,)) if dtype in INTEGERS:
                return spelt["maximum"].format(f"v{only}", typed.number(0))
            case Apply("abs", (only,)) if dtype in INTEGERS:  # Halide's own is unsigned
                return spelt["maximum"].format(f"v{only}", f"-v{only}")
        return typed.step(self._formula, number, shapes, load)

    def _moved(self, dialect: Dialect, offset: int, shapes: Shapes, load: Load) -> Load:
        """Gives a `load` that takes each position in an offset as the index of its dimension."""

        def moved(table: str, indices: list[str]) -> str:
            shape, indices = shapes[table], list(indices)
            dimensions = [(size, math.prod(shape[n + 1 :])) for n, size in enumerate(shape)]
            for position, extent, stride in self._moves(offset):
                if extent > 1:  # a dimension of one element may have been dropped
                    narrow = dialect.functions["int32"].format(f"v{position}")
                    indices[dimensions.index((extent, stride))] = narrow
            return load(table, indices)

        return moved

    def _moves(self, offset: int) -> list[tuple[int, int, int]]:
        """Gives the step, the extent and the stride of each position in an offset."""
        step = self._steps[offset]
        assert isinstance(step, Apply)
        first, second = step.arguments
        if step.function == "add":
            return self._moves(first) + self._moves(second)
        position = self._steps[first]
        assert isinstance(position, Apply)
        return [(first, self._number(position.arguments[1]), self._number(second))]

    def _number(self, position: int) -> int:
        """Gives the value of a step that is a whole constant, or a cast of one."""
        step = self._steps[position]
        if isinstance(step, Apply):
            return self._number(step.arguments[0])
        assert isinstance(step, Const)
        return int(step.value)
