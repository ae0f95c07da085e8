"""Evaluates a formula in one GPU thread, with CUDA's own math functions."""

from collections.abc import Callable, Sequence

from codegen.builder import Builder
from codegen.cuda.memory import ThreadMemory
from codegen.ir import Value
from codegen.lowering.conversions import widened
from codegen.lowering.evaluator import Evaluator, Point
from codegen.lowering.functions import LARGEST_MULTIPLIED_EXPONENT, apply_function
from tensor_ir.expression import Read
from tensor_ir.plan.formula import Formula

_NATIVE = ("exp", "log", "tanh", "erf", "sin", "cos", "rsqrt")
_EXTREMES = {"maximum": "max", "minimum": "min"}


def apply_on_gpu(b: Builder, function: str, arguments: Sequence[Value]) -> Value:
    """Emits a function of the language on a GPU.

    CUDA's own functions are as exact as our polynomials, and use the special function units.
    """
    x = arguments[0]
    if function in _NATIVE:
        return b.op(function, x)
    if function in _EXTREMES:
        return b.op(_EXTREMES[function], *arguments)
    if function == "sigmoid":
        return b.op("div", 1.0, b.op("add", b.op("exp", b.op("neg", x)), 1.0))
    if function == "pow":
        exponent = getattr(arguments[-1], "value", 0.0)
        is_multiplied = (2 * exponent).is_integer() and abs(exponent) <= LARGEST_MULTIPLIED_EXPONENT
        if not is_multiplied:
            return b.op("pow", *arguments)
    return apply_function(b, function, arguments)


class ThreadEvaluator(Evaluator):
    """Evaluates a formula at the points that one thread holds, each of which is a scalar."""

    def __init__(
        self,
        formula: Formula,
        memory: ThreadMemory,
        accumulated: Callable[[Point], Value] | None = None,
    ) -> None:
        """`accumulated` answers an epilogue's read of its reduction."""
        tile = memory.plan.tiles[memory.nest.name]
        unrolled = {digit.counter: digit.axis for digit in tile.held}
        super().__init__(
            formula, memory.integers, tile.positions, unrolled, memory.plan.graph.dtype
        )
        self._memory, self._accumulated = memory, accumulated

    def _apply(self, function: str, arguments: Sequence[Value]) -> Value:
        return apply_on_gpu(self._b, function, arguments)

    def _read(self, read: Read, point: Point) -> Value:
        if self._accumulated and read.tensor == self._memory.nest.name:
            return self._accumulated(point)
        stored = self._memory.access(read).buffer.dtype
        value = widened(self._b, self._memory.load(read, point), stored, self._dtype)
        # A masked load already gives 0.0. The text is compared, because -0.0 is another fill.
        inside = self._memory.readable(read, point) if repr(read.fill) != "0.0" else None
        return value if inside is None else self._b.op("select", inside, value, read.fill)
