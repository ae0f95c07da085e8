"""Prints loop IR as C. As in the LLVM printer, each launch becomes a function over a range of tasks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from codegen import ir
from codegen.c.support import Support
from codegen.c.syntax import held_as, numbers, size_bytes
from tensor_ir.targets.cpu import Target

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "mod": "%",
    "shl": "<<",
    "shr": ">>",
    "and": "&",
    "or": "|",
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LIBRARY = ("floor", "round", "sqrt", "sin", "cos")


class CSource(NamedTuple):
    functions: str
    bind: list[str]  # statements that need `table`
    run: list[str]


def print_c(module: ir.Module, target: Target) -> CSource:
    printer = _Printer(module, target)
    bind, run = list(printer.calls(module.bind)), list(printer.calls(module.run))
    return CSource("\n\n".join([printer.support.text(), *printer.functions]), bind, run)


class _Printer:
    def __init__(self, module: ir.Module, target: Target) -> None:
        self.support, self.functions = Support(target), list[str]()
        self._buffers = {buffer: f"b{number}" for number, buffer in enumerate(module.buffers)}
        self._used: dict[ir.BufferRef, None] = {}
        self._has_streamed = False
        self._scaled: dict[
            ir.Value, ir.Value
        ] = {}  # for each product with a constant, its other factor

    def calls(self, block: ir.Block) -> Iterator[str]:
        for is_parallel, run in itertools.groupby(
            block.statements, lambda s: isinstance(s, ir.Parallel)
        ):
            statements = list(run)
            if not is_parallel:
                yield f"{self._tasks(ir.Block(statements), 'task')}(table, 0, 0, 1);"
            for loop in (s for s in statements if isinstance(s, ir.Parallel)):
                yield (
                    f"spread({self._tasks(loop.body, loop.task.name)},"
                    f" table, {loop.tasks}, {loop.threads});"
                )

    def _tasks(self, body: ir.Block, task: str) -> str:
        name, self._used, self._has_streamed = f"tasks{len(self.functions)}", {}, False
        lines = [
            f"for (int64_t {task} = first; {task} < end; {task}++) {{",
            *self._block(body),
            "}",
        ]
        pointers = []
        for buffer in self._used:
            kind = self.support.loose(ir.Type(buffer.dtype))
            start = f"table[{buffer.slot}]" + f" + {buffer.offset_bytes}" * bool(
                buffer.offset_bytes
            )
            start += f" + thread * {buffer.thread_bytes}" * bool(buffer.thread_bytes)
            pointers.append(
                f"{kind} *const {self._buffers[buffer]} = ({kind} *)({start});  // {buffer.name}"
            )
        # Streaming stores are not ordered with the signal that a task is done.
        lines += ["__atomic_thread_fence(__ATOMIC_SEQ_CST);"] * self._has_streamed
        head = (
            f"TW_TASKS void {name}(char *const *table, "
            f"int64_t thread, int64_t first, int64_t end) {{"
        )
        self.functions.append("\n  ".join([head, *pointers, *lines]) + "\n}")
        return name

    def _block(self, block: ir.Block, results: Sequence[ir.Var] = ()) -> list[str]:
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
                if (
                    stream
                    and mask is None
                    and address.spread is None
                    and size_bytes(value.type) >= 16
                ):
                    self._has_streamed = True
                    yield f"{self.support.stream(value.type)}({self._pointer(address)}, {self._name(value)});"
                else:
                    yield f"{self._access(value.type, address, mask, self._name(value))};"
            case ir.Prefetch(address, for_write):
                yield f"__builtin_prefetch({self._pointer(address)}, {int(for_write)});"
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
        return (
            f"{self._buffers[address.buffer]} + {self._name(address.base)}"
            + f" + {address.offset}" * bool(address.offset)
        )

    def _access(
        self, kind: ir.Type, address: ir.Address, mask: ir.Value | None, stored: str = ""
    ) -> str:
        """A load, or with `stored` a store."""
        pointer, value = self._pointer(address), f", {stored}" * bool(stored)
        if kind.lanes == 1 or (mask is None and address.spread is None):
            assert mask is None or kind.lanes > 1
            return f"*({self.support.loose(kind)} *)({pointer})" + f" = {stored}" * bool(stored)
        flags = mask.value if isinstance(mask, ir.Literal) and not address.spread else None
        if isinstance(flags, tuple) and flags[0] and list(flags) == sorted(flags, reverse=True):
            return f"{self.support.first_lanes(not stored, kind, sum(flags))}({pointer}{value})"
        function = self.support.masked(
            not stored, kind, address.spread.type if address.spread else None
        )
        operands = [
            mask or ir.Literal(ir.Type("bool", kind.lanes), True),
            *filter(None, [address.spread]),
        ]
        return f"{function}({pointer}, {', '.join(map(self._name, operands))}{value})"

    def _operation(self, let: ir.Let) -> str:
        result, op, arguments, picks = let
        kind, source, names = (
            result.type,
            arguments[0].type,
            [self._name(value) for value in arguments],
        )
        own, support = self.support.type(kind), self.support
        if op == "mul" and isinstance(arguments[1], ir.Literal):
            self._scaled[result] = arguments[0]
        if op == "fma":
            # x * high + x * low stands for a division, which is right only if this rounds once.
            is_quotient = self._scaled.get(arguments[2]) is arguments[0]
            return f"{support.multiply_add(kind, must_fuse=is_quotient)}({', '.join(names)})"
        if op in _INFIX:
            wraps = kind.scalar == "int32" and op in ("add", "sub", "mul", "shl")
            if wraps or (not kind.is_float and op in ("div", "mod")):
                unsigned = support.type(kind, is_unsigned=True)
                return f"({own})(({unsigned}){names[0]} {_INFIX[op]} ({unsigned}){names[1]})"
            return f" {_INFIX[op]} ".join(names)
        if op in _COMPARISONS:
            return self._compared(source, f" {_COMPARISONS[op]} ".join(names))
        if op in _LIBRARY or (op == "abs" and kind.lanes == 1):
            return f"{support.arithmetic(op, kind)}({', '.join(names)})"
        match op:
            case "min" | "max":
                return self._selected(
                    kind, self._compared(kind, f" {'<>'[op == 'max']} ".join(names)), *names
                )
            case "select":
                return self._selected(kind, *names)
            case "neg" | "not":
                return ("-" if op == "neg" else "~" if kind.lanes > 1 else "!") + names[0]
            case "abs" | "copysign":
                return self._signed(kind, names)
            case "opaque":
                return names[0]
            case "any":
                return f"{support.any(source)}({names[0]})"
            case "splat":
                return f"{support.splat(kind)}({'-' * (kind.scalar == 'bool')}{names[0]})"
            case "shuffle" if len(picks) == 1:
                return f"{names[0]}[{picks[0]}]" + " & 1" * (kind.scalar == "bool")
            case "shuffle":
                return f"__builtin_shufflevector({names[0]}, {names[-1]}, {', '.join(map(str, picks))})"
            case "bitcast" if kind.lanes == 1:
                return f"((union {{ {support.type(source)} from; {own} to; }}){{{names[0]}}}).to"
            case "bitcast":
                return f"({own}){names[0]}"
        return self._converted(names[0], source, kind)

    def _compared(self, operands: ir.Type, test: str) -> str:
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
        """The first one's size, with the sign of the second if there is one."""
        if kind.lanes == 1:
            return f"__builtin_copysign{'f' * (kind.bits == 32)}({', '.join(names)})"
        bits, size = (
            self.support.type(ir.Type(f"int{kind.bits}", kind.lanes)),
            f"INT{kind.bits}_MAX",
        )
        sign = "".join(f" | (({bits}){name} & ~{size})" for name in names[1:])
        return f"({self.support.type(kind)})((({bits}){names[0]} & {size}){sign})"

    def _converted(self, name: str, source: ir.Type, kind: ir.Type) -> str:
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
