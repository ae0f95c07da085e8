"""Prints loop IR as C.

As in the LLVM printer, each parallel loop becomes a function over a range of its iterations, and so
does each run of serial code. The text relies on `exports/prelude.c.txt` for `spread` and the `TW_`
macros.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from codegen import ir
from codegen.c.support import STREAMED_BYTES, Support
from codegen.c.syntax import float_suffix, held_as, numbers, size_bytes
from codegen.intrinsics import SPELLINGS
from tensor_ir.targets.cpu import Target

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "shl": "<<", "shr": ">>",
    "and": "&", "or": "|",
}  # fmt: skip
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LIBRARY = ("floor", "round", "sqrt", "sin", "cos")


class CSource(NamedTuple):
    """The C of one module: its functions, and the statements that call them in `bind` and in `run`."""

    functions: str
    bind: list[str]  # these and `run` expect a variable `table`
    run: list[str]


def print_c(module: ir.Module, target: Target, has_int64_data: bool = False) -> CSource:
    """Gives a module as C, with the typedefs and inline functions that it uses in front.

    Without `has_int64_data`, every int64 is an index, whose arithmetic cannot overflow.
    """
    support, functions = Support(target), list[str]()
    printer = _Printer(module, has_int64_data, support, functions)
    bind, run = list(printer.calls(module.bind)), printer.run(module)
    return CSource("\n\n".join([support.text(), *functions]), bind, run)


def print_runs(
    modules: Iterable[tuple[ir.Module, bool]], target: Target
) -> tuple[str, list[list[str]]]:
    """Gives the functions of several modules' runs as one text, and the statements of each run.

    Each module comes with its `has_int64_data`, as for `print_c`.
    """
    support, functions = Support(target), list[str]()
    runs = [
        _Printer(module, has_int64_data, support, functions).run(module)
        for module, has_int64_data in modules
    ]
    return "\n\n".join([support.text(), *functions]), runs


class _Printer:
    """Adds the functions of one module to `functions`, and the code that they use to `support`."""

    def __init__(
        self, module: ir.Module, has_int64_data: bool, support: Support, functions: list[str]
    ) -> None:
        # These integers may overflow, and must then wrap around.
        self._wrapping = ("int16", "int32", *(["int64"] if has_int64_data else []))
        self.support, self.functions = support, functions
        self._buffers = {buffer: f"b{number}" for number, buffer in enumerate(module.buffers)}
        self._used: dict[ir.BufferRef, None] = {}
        self._has_streamed = False
        self._called: dict[
            int, str
        ] = {}  # the function of each block that a `Call` runs, by its id
        # For each product with a constant, this has its other factor.
        self._scaled: dict[ir.Value, ir.Value] = {}

    def run(self, module: ir.Module) -> list[str]:
        """Gives the statements of a run, which take the first piece that fits the call's sizes."""
        lines: list[str] = []
        for test, own in module.pieces:
            lines.append(
                f"{'} else ' if lines else ''}if ({self._integer_function(test)}(table)) {{"
            )
            lines += (f"  {call}" for call in self.calls(own))
        calls = list(self.calls(module.run))
        return [*lines, "} else {", *(f"  {call}" for call in calls), "}"] if lines else calls

    def calls(self, block: ir.Block) -> Iterator[str]:
        """Prints a function for each parallel loop and each run of serial code, and yields their calls."""
        for is_parallel, run in itertools.groupby(
            block.statements, lambda s: isinstance(s, ir.Parallel)
        ):
            statements = list(run)
            if not is_parallel:
                yield f"{self._function(ir.Block(statements), 'task')}(table, 0, 0, 1);"
            for loop in (s for s in statements if isinstance(s, ir.Parallel)):
                function = self._function(loop.body, loop.counter.name)
                count = loop.iterations
                tasks = (
                    f"{self._integer_function(count)}(table)"
                    if isinstance(count, ir.Block)
                    else count
                )
                yield f"spread({function}, table, {tasks}, {loop.threads});"

    def _integer_function(self, body: ir.Block) -> str:
        """Prints a function of the table that gives what the block yields, and gives its name."""
        name, self._used = f"integer{len(self.functions)}", {}
        lines = [line for statement in body.statements for line in self._statement(statement)]
        head, end = (
            f"static int64_t {name}(char *const *table) {{",
            f"return {self._name(body.yields[0])};",
        )
        self.functions.append("\n  ".join([head, *self._buffer_pointers(), *lines, end]) + "\n}")
        return name

    def _function(self, body: ir.Block, counter: str) -> str:
        """Prints a function that runs the body for a range of iterations, and gives its name."""
        self._used, self._has_streamed = {}, False
        lines = [
            f"for (int64_t {counter} = first; {counter} < end; {counter}++) {{",
            *self._block(body),
            "}",
        ]
        if self._has_streamed:  # such stores are not ordered with the signal that a thread is done
            lines.append("__atomic_thread_fence(__ATOMIC_SEQ_CST);")
        name = f"tasks{len(self.functions)}"
        head = (
            f"TW_TASKS void {name}(char *const *table, "
            f"int64_t thread, int64_t first, int64_t end) {{"
        )
        self.functions.append("\n  ".join([head, *self._buffer_pointers(), *lines]) + "\n}")
        return name

    def _buffer_pointers(self) -> Iterator[str]:
        """Yields the declarations of the buffers that the function used."""
        for buffer in self._used:
            kind = self.support.loose(ir.Type(buffer.dtype))
            start = f"table[{buffer.slot}]"
            if buffer.offset_bytes:
                start += f" + {buffer.offset_bytes}"
            if buffer.thread_bytes:
                start += f" + thread * {buffer.thread_bytes}"
            yield f"{kind} *const {self._buffers[buffer]} = ({kind} *)({start});  // {buffer.name}"

    def _block(self, block: ir.Block, results: Sequence[ir.Var] = ()) -> list[str]:
        """Gives a block's indented lines. The last of them assign what it yields to `results`."""
        lines = [line for statement in block.statements for line in self._statement(statement)]
        lines += [
            f"{r.name} = {self._name(v)};" for r, v in zip(results, block.yields, strict=True)
        ]
        return [f"  {line}" for line in lines]

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(result):
                yield f"{self._declared(result)} = {self._operation(statement)};"
            case ir.Load(result, address, mask):
                yield f"{self._declared(result)} = {self._access(result.type, address, mask)};"
            case ir.Store(address, value, mask, stream):
                is_plain = mask is None and address.spread is None
                if stream and is_plain and size_bytes(value.type) >= STREAMED_BYTES:
                    self._has_streamed = True
                    yield f"{self.support.stream(value.type)}({self._pointer(address)}, {self._name(value)});"
                else:
                    yield f"{self._access(value.type, address, mask, self._name(value))};"
            case ir.Prefetch(address, for_write) as prefetch:
                hints = f"{int(for_write)}, {prefetch.locality}"
                yield f"__builtin_prefetch({self._pointer(address)}, {hints});"
            case ir.Fence():
                yield '__asm__ volatile("" ::: "memory");'
            case ir.For(counter, trips, carried, initial, body, results):
                yield from (
                    f"{self._declared(r)} = {self._name(v)};"
                    for r, v in zip(results, initial, strict=True)
                )
                yield f"{self._declared(counter)} = 0;"
                yield "TW_ROLLED do {"
                yield from (
                    f"  {self._declared(c)} = {r.name};"
                    for c, r in zip(carried, results, strict=True)
                )
                yield from self._block(body, results)
                yield f"}} while (++{counter.name} != {self._name(trips)});"
            case ir.If(condition, then, otherwise, results):
                yield from (f"{self._declared(result)};" for result in results)
                yield f"if ({self._name(condition)}) {{"
                yield from self._block(then, results)
                if others := self._block(otherwise, results):
                    yield from ("} else {", *others)
                yield "}"
            case ir.Fork(counter, count, threads, body):
                function = copy.copy(self)._function(body, counter.name)
                yield f"spread({function}, table, {self._name(count)}, {threads});"
            case ir.Call(body, table):
                if id(body) not in self._called:
                    self._called[id(body)] = copy.copy(self)._function(body, "task")
                slots = ", ".join(f"(char *)({self._pointer(address)})" for address in table)
                yield f"{self._called[id(body)]}((char *const[]){{{slots}}}, 0, 0, 1);"

    def _declared(self, variable: ir.Var) -> str:
        return f"{self.support.type(variable.type)} {variable.name}"

    def _name(self, value: ir.Value) -> str:
        if isinstance(value, ir.Var):
            return value.name
        if value.type.lanes > 1:
            return f"(({self.support.type(value.type)}){{{numbers(value)}}})"
        return f"({text})" if (text := numbers(value)).startswith("-") else text

    def _pointer(self, address: ir.Address) -> str:
        self._used[address.buffer] = None
        pointer = f"{self._buffers[address.buffer]} + {self._name(address.base)}"
        return f"{pointer} + {address.offset}" if address.offset else pointer

    def _access(
        self, kind: ir.Type, address: ir.Address, mask: ir.Value | None, stored: str = ""
    ) -> str:
        """Gives the expression of a load, or of a store if `stored` names the value to store."""
        pointer, is_load = self._pointer(address), not stored
        if kind.lanes == 1 or (mask is None and address.spread is None):
            assert mask is None or kind.lanes > 1
            element = f"*({self.support.loose(kind)} *)({pointer})"
            return element if is_load else f"{element} = {stored}"
        value = "" if is_load else f", {stored}"
        flags = mask.value if isinstance(mask, ir.Literal) and not address.spread else None
        if isinstance(flags, tuple) and flags[0] and list(flags) == sorted(flags, reverse=True):
            return f"{self.support.first_lanes(is_load, kind, sum(flags))}({pointer}{value})"
        function = self.support.masked(
            is_load, kind, address.spread.type if address.spread else None
        )
        operands = [mask or ir.Literal(ir.Type("bool", kind.lanes), True)]
        if address.spread:
            operands.append(address.spread)
        return f"{function}({pointer}, {', '.join(map(self._name, operands))}{value})"

    def _operation(self, let: ir.Let) -> str:
        """Gives the expression that computes a `Let`."""
        result, op, arguments, picks = let
        kind, source = result.type, arguments[0].type
        names = [self._name(value) for value in arguments]
        own, support = self.support.type(kind), self.support
        if op == "mul" and isinstance(arguments[1], ir.Literal):
            self._scaled[result] = arguments[0]
        if op == "fma":
            # x * high + x * low stands for a division, which is right only if this rounds once.
            is_quotient = self._scaled.get(arguments[2]) is arguments[0]
            return f"{support.multiply_add(kind, must_fuse=is_quotient)}({', '.join(names)})"
        if op in _INFIX:
            # Signed overflow would be undefined, and what is divided is never negative.
            wraps = kind.scalar in self._wrapping and op in ("add", "sub", "mul", "shl")
            if wraps or (not kind.is_float and op in ("div", "mod")):
                unsigned = support.type(kind, is_unsigned=True)
                widening = "1u * " if kind == ir.Type("int16") else ""  # or C would make it signed
                return (
                    f"({own})({widening}({unsigned}){names[0]} {_INFIX[op]} ({unsigned}){names[1]})"
                )
            return f" {_INFIX[op]} ".join(names)
        if op in _COMPARISONS:
            return self._compared(source, f" {_COMPARISONS[op]} ".join(names))
        if op in _LIBRARY or (op == "abs" and kind.lanes == 1):
            return f"{support.arithmetic(op, kind)}({', '.join(names)})"
        if op.startswith(ir.LIBRARY):
            return f"{support.arithmetic(op.removeprefix(ir.LIBRARY), kind)}({', '.join(names)})"
        if op in SPELLINGS:
            return f"{support.dot_product(op, kind, len(names))}({', '.join(names)})"
        match op:
            case "join":
                return f"({own}){{{', '.join(names)}}}"
            case "min" | "max":
                comparison = " > " if op == "max" else " < "
                return self._selected(kind, self._compared(kind, comparison.join(names)), *names)
            case "select":
                return self._selected(kind, *names)
            case "neg":
                return f"-{names[0]}"
            case "not":
                return f"~{names[0]}" if kind.lanes > 1 else f"!{names[0]}"
            case "abs" | "copysign":
                return self._signed(kind, names)
            case "opaque":
                return names[0]
            case "any":
                return f"{support.any(source)}({names[0]})"
            case "splat":
                sign = (
                    "-" if kind.scalar == "bool" else ""
                )  # true is 1 in a scalar and -1 in a lane
                return f"{support.splat(kind)}({sign}{names[0]})"
            case "shuffle" if len(picks) == 1:
                lane = f"{names[0]}[{picks[0]}]"
                return f"{lane} & 1" if kind.scalar == "bool" else lane
            case "shuffle":
                return f"__builtin_shufflevector({names[0]}, {names[-1]}, {', '.join(map(str, picks))})"
            case "bitcast" if 1 in (kind.lanes, source.lanes):
                return f"((union {{ {support.type(source)} from; {own} to; }}){{{names[0]}}}).to"
            case "bitcast":
                return f"({own}){names[0]}"
        return self._converted(names[0], source, kind)

    def _compared(self, operands: ir.Type, test: str) -> str:
        """Gives a comparison as a boolean. C makes its lanes as wide as the operands', so they are
        converted.
        """
        if operands.lanes == 1:
            return f"({test})"
        return (
            f"__builtin_convertvector({test}, {self.support.type(ir.Type('bool', operands.lanes))})"
        )

    def _selected(self, kind: ir.Type, mask: str, first: str, second: str) -> str:
        if kind.lanes == 1:
            return f"{mask} ? {first} : {second}"
        return f"{self.support.select(kind)}({mask}, {first}, {second})"

    def _signed(self, kind: ir.Type, names: list[str]) -> str:
        """Gives the first value's magnitude, with the sign of the second if there is one."""
        if kind.lanes == 1:
            return f"__builtin_copysign{float_suffix(kind)}({', '.join(names)})"
        bits = self.support.type(ir.Type(f"int{kind.bits}", kind.lanes))
        size = f"INT{kind.bits}_MAX"
        sign = "".join(f" | (({bits}){name} & ~{size})" for name in names[1:])
        return f"({self.support.type(kind)})((({bits}){names[0]} & {size}){sign})"

    def _converted(self, name: str, source: ir.Type, kind: ir.Type) -> str:
        """Gives a value converted from `source` to `kind`. A float16 goes by way of float32."""
        single = ir.Type("float32", kind.lanes)
        if source.scalar == "float16":
            return self._converted(f"{self.support.half(True, kind.lanes)}({name})", single, kind)
        if kind.scalar == "float16":
            return (
                f"{self.support.half(False, kind.lanes)}({self._converted(name, source, single)})"
            )
        if held_as(source) == held_as(kind):
            return name
        own = self.support.type(kind)
        return f"({own}){name}" if kind.lanes == 1 else f"__builtin_convertvector({name}, {own})"
