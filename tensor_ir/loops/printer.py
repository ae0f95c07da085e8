"""Prints the plan of a loop nest for people, as the Python that it amounts to."""

import re
from collections.abc import Iterator, Sequence

from tensor_ir.loops.affine import Affine
from tensor_ir.loops.plan import LoopPlan
from tensor_ir.loops.planned import ALWAYS, STRIP, Assignment, Guard, KernelCall, Scan, Step
from tensor_ir.loops.values import Element, Index, Number, Value, substituted

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "and": "&", "or": "|", "shl": "<<",
    "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_NUMBA_KERNELS = {
    "serial": "numba.njit",
    "parallel": "numba.njit(parallel=True, fastmath=True)",
}


def format_loops(plan: LoopPlan) -> str:
    """Gives the transformed nest, with a comment on each loop that is not plain."""
    if plan.schedule.loops and plan.schedule.loops.numba:
        return (
            f"# as written, under {_NUMBA_KERNELS[plan.schedule.loops.numba]}\n{plan.nest.source}"
        )
    heading = ["# in the exact order of every sum"] if plan.is_exact else []
    return "\n".join([*heading, *_Printer(plan).block(plan.steps, [])])


class _Printer:
    def __init__(self, plan: LoopPlan) -> None:
        self._arrays = plan.nest.body.arrays

    def block(
        self, steps: Sequence[Step], names: list[str], is_shared: bool = False
    ) -> Iterator[str]:
        for step in steps:
            guard = step.bounds.guard if isinstance(step, Scan) else step.guard
            if isinstance(step, Scan):
                lines = self._scan(step, names, is_shared)
            else:
                lines = iter(
                    [self._assignment(step, names) if isinstance(step, Assignment) else _call(step)]
                )
            if guard == ALWAYS:
                yield from lines
            else:
                yield f"if {_condition(guard, names)}:"
                yield from (f"  {line}" for line in lines)

    def _scan(self, scan: Scan, names: list[str], is_shared: bool) -> Iterator[str]:
        name = scan.label if scan.label not in names else f"{scan.label}{scan.depth}"
        first, end = scan.bounds.first.text(names), (scan.bounds.last + 1).text(names)
        notes = [scan.note] if scan.note else []
        notes += [f"unrolled {scan.unroll} times and jammed"] if scan.unroll > 1 else []
        notes += [f"vectors of {scan.widths[0]}"] if scan.widths else []
        walk = "prange" if scan.shared or is_shared else "range"
        comment = f"  # {'; '.join(notes)}" if notes else ""
        yield f"for {name} in {walk}({end if first == '0' else f'{first}, {end}'}):{comment}"
        yield from (
            f"  {line}" for line in self.block(scan.body, [*names, name], len(scan.shared) > 1)
        )

    def _assignment(self, step: Assignment, names: list[str]) -> str:
        statement, comment = step.statement, ""
        sides: list[Value] = [step.target, step.value]
        if statement and step.counters is not None:
            sides = [substituted(own, step.counters) for own in (statement.target, statement.value)]
            comment = f"  # {statement.name}{', summed in registers' if step.accumulated else ''}"
        names = names + [""] * (STRIP - len(names)) + names
        return " = ".join(self._value(side, names, is_whole=True) for side in sides) + comment

    def _value(self, value: Value, names: list[str], is_whole: bool = False) -> str:
        if isinstance(value, Number):
            return repr(value.value)
        if isinstance(value, Element):
            array = self._arrays.get(value.array.removeprefix("partial "))
            label = ("partial_" * value.array.startswith("partial ")) + (
                array.label if array else ""
            )
            return (
                f"{label}[{', '.join(x.text(names) for x in value.subscripts)}]"
                if value.subscripts
                else label
            )
        if isinstance(value, Index):
            text = value.affine.text(names)
            return text if is_whole or re.fullmatch(r"\w+", text) else f"({text})"
        if value.function in _INFIX:
            text = f" {_INFIX[value.function]} ".join(
                self._value(own, names) for own in value.operands
            )
            return text if is_whole else f"({text})"
        function = value.dtype if value.function == "convert" else value.function
        return f"{function}({', '.join(self._value(own, names, True) for own in value.operands)})"


def _call(call: KernelCall) -> str:
    nest = call.kernel.run[-1]
    tile = call.kernel.accumulator_note(nest, "the sums")
    return f"product_kernel()  # this whole tile of {call.statement.name}, with {tile}"


def _condition(guard: Guard, names: list[str], is_inner: bool = False) -> str:
    parts = [
        _condition(p, names, True) if isinstance(p, Guard) else _inequality(p, names)
        for p in guard.parts
    ]
    text = (" or " if guard.is_any else " and ").join(parts) or str(not guard.is_any)
    return f"({text})" if is_inner and len(parts) > 1 else text


def _inequality(value: Affine, names: list[str]) -> str:
    """Writes `value >= 0` with no negative term on either side."""
    greater = Affine(tuple(term for term in value.terms if term[1] > 0), max(value.constant, 0))
    return f"{(greater - value).text(names)} <= {greater.text(names)}"
