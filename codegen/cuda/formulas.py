"""Evaluates a formula in one GPU thread."""

from collections.abc import Callable, Sequence

from codegen.cuda.functions import apply_on_gpu, may_use_quick_exp, quick_exp
from codegen.cuda.gathers import load_displaced
from codegen.cuda.memory import ThreadMemory
from codegen.ir import Value
from codegen.lowering.conversions import padded, widened
from codegen.lowering.evaluator import Evaluator, Point
from tensor_ir.expression import Read
from tensor_ir.plan.formula import Apply, Formula
from tensor_ir.plan.nest import BasePlan, Nest


def has_int64_data(plan: BasePlan, nest: Nest) -> bool:
    """Tells whether a nest reads, makes or writes int64 values, as every gather does.

    The loop IR has one type for those and for indices, so such a kernel cannot narrow it to 32 bits.
    """
    steps = (*nest.formula.steps, *(nest.epilogue.steps if nest.epilogue else ()))
    casts = {step.function for step in steps if isinstance(step, Apply)}
    stored = {plan.buffers[read.tensor].dtype for read in (*nest.reads, nest.write)}
    return "int64" in casts | stored


class ThreadEvaluator(Evaluator):
    """Evaluates a formula at the points that one thread holds, each of which is a scalar."""

    def __init__(
        self,
        formula: Formula,
        memory: ThreadMemory,
        accumulated: Callable[[Point], Value] | None = None,
    ) -> None:
        """`accumulated` answers an epilogue's read of its reduction."""
        tile = memory.tile
        unrolled = {digit.counter: digit.axis for digit in tile.held}
        super().__init__(
            formula, memory.integers, tile.positions, unrolled, memory.plan.graph.dtype
        )
        self._memory, self._accumulated = memory, accumulated
        self._has_quick_exp = may_use_quick_exp(memory.plan.graph)

    def _apply(self, function: str, arguments: Sequence[Value]) -> Value:
        if function == "exp" and self._has_quick_exp:
            return quick_exp(self._b, arguments[0])
        return apply_on_gpu(self._b, function, arguments)

    def _read(self, read: Read, point: Point) -> Value:
        if self._accumulated and read.tensor == self._memory.nest.name:
            return self._accumulated(point)
        return self._filled(read, point, self._memory.load(read, point))

    def _displaced_read(self, read: Read, point: Point, offset: Value) -> Value:
        loaded = load_displaced(self._memory, self._formula, read, point, offset)
        return self._filled(read, point, loaded)

    def _filled(self, read: Read, point: Point, loaded: Value) -> Value:
        """Widens a loaded element for arithmetic, or gives the read's fill outside its tensor."""
        value = widened(self._b, loaded, self._memory.access(read).buffer.dtype, self._dtype)
        # A masked load already gives 0.0. The text is compared, because -0.0 is another fill.
        inside = self._memory.readable(read, point) if repr(read.fill) != "0.0" else None
        return padded(self._b, value, inside, read.fill)
