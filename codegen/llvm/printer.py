"""Prints loop IR as LLVM text that needs no optimiser, only LLVM's back end.

The module has two entry points. Each is given the table of buffers, and a function that shares the
iterations of a parallel loop among threads:

    void tw_bind(void **table, parallel_for *run_tasks)
    void tw_run(void **table, parallel_for *run_tasks)

    typedef void tasks(void **table, int64 thread, int64 first, int64 end);
    typedef void parallel_for(tasks *body, void **table, int64 count, int64 threads);

A `tasks` function runs the iterations of one parallel loop from `first` up to `end`.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence

from codegen import ir
from codegen.intrinsics import SPELLINGS
from codegen.llvm.syntax import (
    FLOAT_INSTRUCTIONS,
    INTEGER_INSTRUCTIONS,
    INTRINSICS,
    lane_numbers,
    name,
    suffix,
    type_name,
    typed,
)
from tensor_ir.targets.cpu import Target
from tilewright_runtime.cpu.binary import BIND_SYMBOL, RUN_SYMBOL
from tilewright_runtime.cpu.machine_code import BASE_CPUS

_PREFETCH_DATA = "1"  # the last argument of llvm.prefetch, which could also ask for instructions
_LANE_BITS = {"i8": 8, "i16": 16, "i32": 32, "bfloat": 16}
_STREAMED_BYTES = 16  # the least that one streaming store writes, and its alignment


def print_module(module: ir.Module, target: Target) -> str:
    """Gives the text of an LLVM module for the target's architecture and features."""
    printer = _Printer(target)
    for buffer in module.buffers:
        if buffer.symbol:
            printer.offsets(buffer, "internal " if module.routines else "")
    for routine in module.routines:
        printer.routine(routine, "internal ")
    printer.entry_point(BIND_SYMBOL, module.bind)
    printer.entry_point(RUN_SYMBOL, module.run, module.pieces)
    return printer.text()


def print_routine(routine: ir.Routine, target: Target) -> str:
    """Gives the text of an LLVM module that exports one routine."""
    printer = _Printer(target)
    printer.routine(routine, "")
    return printer.text()


class _Printer:
    """Collects the `functions` of one LLVM module, and the `declarations` of what else they call."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._defined: set[str] = set()  # the symbols of the routines and offsets so far
        self._numbers = itertools.count()
        self.functions: list[str] = []
        self.declarations: dict[str, None] = {}
        self._called: dict[
            int, str
        ] = {}  # the function of each block that a `Call` runs, by its id
        # The rest describes the function that is being printed.
        self._lines: list[str] = []
        self._label = ""  # of the current basic block
        self._has_streamed = self._has_forked = False
        self._tables: list[str] = []  # the instructions that make room for its calls' tables
        self._used: dict[ir.BufferRef, str] = {}  # with the name of the pointer to its start
        self._pointers: dict[tuple[ir.BufferRef, ir.Value], str] = {}

    def text(self) -> str:
        target = self._target
        features = ",".join(f"+{feature}" for feature in target.features)
        attributes = (
            f'attributes #0 = {{ nounwind "target-cpu"="{BASE_CPUS[target.architecture]}" '
            f'"tune-cpu"="{target.cpu}" "target-features"="{features}" }}'
        )
        triple = f'target triple = "{target.architecture}-unknown-linux-gnu"'
        return "\n\n".join([triple, *self.functions, "\n".join(self.declarations), attributes, ""])

    def offsets(self, buffer: ir.BufferRef, linkage: str) -> None:
        """Prints the constant in which routines find where a buffer lies."""
        self._defined.add(buffer.symbol)
        numbers = f"[i64 {buffer.offset_bytes}, i64 {buffer.thread_bytes}]"
        self.declarations[f"@{buffer.symbol} = {linkage}constant [2 x i64] {numbers}"] = None

    def routine(self, routine: ir.Routine, linkage: str) -> None:
        """Prints a routine. One that it calls is taken to be in another module, unless it came before."""
        symbol, parameters, body = routine
        self._defined.add(symbol)
        if parameters is None:
            self.entry_point(symbol, body, linkage=linkage)
            return
        self._lines, self._label, self._used, self._pointers = [], "entry", {}, {}
        self._block(body)
        listed = ", ".join(["ptr %table", "i64 %thread", *map(typed, parameters)])
        lines = [f"define {linkage}void @{symbol}({listed}) #0 {{", "entry:"]
        lines += [*self._buffer_pointers(), *self._lines, "  ret void", "}"]
        self.functions.append("\n".join(lines))

    def _routine_call(self, symbol: str, *arguments: str) -> str:
        """Gives the text of a call of a routine. Each argument is a type and a name."""
        if symbol not in self._defined:
            types = ", ".join(argument.split()[0] for argument in arguments)
            self.declarations[f"declare void @{symbol}({types}) #0"] = None
        return f"call void @{symbol}({', '.join(arguments)})"

    def entry_point(
        self,
        symbol: str,
        block: ir.Block,
        pieces: Sequence[tuple[ir.Block, ir.Block]] = (),
        linkage: str = "",
    ) -> None:
        """Prints an entry point. It runs the first of the `pieces` that fits, or else `block`."""
        lines = []
        for number, (test, own) in enumerate(pieces):
            lines += [
                f"%fits{number} = call i64 {self._integer_function(test)}(ptr %table)",
                f"%take{number} = icmp ne i64 %fits{number}, 0",
                f"br i1 %take{number}, label %piece{number}, label %next{number}",
                f"piece{number}:",
                *self._calls(own),
                "ret void",
                f"next{number}:",
            ]
        body = "".join(f"  {line}\n" for line in (*lines, *self._calls(block)))
        self.functions.append(
            f"define {linkage}void @{symbol}(ptr %table, ptr %run_tasks) #0 {{\n{body}  ret void\n}}"
        )

    def _calls(self, block: ir.Block) -> Iterator[str]:
        """Prints a function for each parallel loop and each run of serial code, and yields their calls."""
        for is_call, run in itertools.groupby(
            block.statements, lambda s: isinstance(s, ir.Parallel | ir.Launch)
        ):
            statements = list(run)
            for launch in (s for s in statements if isinstance(s, ir.Launch)):
                yield self._routine_call(launch.symbol, "ptr %table", "ptr %run_tasks")
            if not is_call:
                function = self._function(ir.Block(statements))
                more = ", ptr %run_tasks" if self._has_forked else ""
                yield f"call void {function}(ptr %table, i64 0, i64 0, i64 1{more})"
            for loop in (s for s in statements if isinstance(s, ir.Parallel)):
                function, count = self._function(loop.body, loop.counter), loop.iterations
                tasks = f"%count{len(self.functions)}" if isinstance(count, ir.Block) else count
                if isinstance(count, ir.Block):
                    yield f"{tasks} = call i64 {self._integer_function(count)}(ptr %table)"
                yield f"call void %run_tasks(ptr {function}, ptr %table, i64 {tasks}, i64 {loop.threads})"

    def _integer_function(self, body: ir.Block) -> str:
        """Prints a function of the table that gives what the block yields, and gives its symbol."""
        symbol = f"@integer{len(self.functions)}"
        self._lines, self._label, self._used, self._pointers = [], "entry", {}, {}
        self._block(body)
        header = f"define internal i64 {symbol}(ptr %table) #0 {{\nentry:\n  %thread = add i64 0, 0"
        lines = [
            header,
            *self._buffer_pointers(),
            *self._lines,
            f"  ret {typed(body.yields[0])}",
            "}",
        ]
        self.functions.append("\n".join(lines))
        return symbol

    def _function(self, body: ir.Block, counter: ir.Var | None = None) -> str:
        """Prints a `tasks` function and gives its symbol. Without a counter, the body runs once."""
        self._lines, self._label, self._used, self._pointers = [], "entry", {}, {}
        self._tables, self._has_forked = [], False
        if counter is None:
            self._block(body)
        else:
            self._loop(counter, "%first", "%end", (), (), body)
        if self._has_streamed:  # such stores are not ordered with the signal that a thread is done
            self._emit("fence seq_cst")
            self._has_streamed = False
        symbol, more = (
            f"@tasks{len(self.functions)}",
            ", ptr %run_tasks" if self._has_forked else "",
        )
        header = f"define internal void {symbol}(ptr %table, i64 %thread, i64 %first, i64 %end{more}) #0 {{"
        lines = [header, "entry:", *self._tables, *self._buffer_pointers(), *self._lines]
        self.functions.append("\n".join([*lines, "  ret void", "}"]))
        return symbol

    def _inner_function(self, body: ir.Block, counter: ir.Var | None = None) -> str:
        """Does what `_function` does, in the middle of printing another function."""
        return copy.copy(self)._function(body, counter)

    def _fork(self, fork: ir.Fork) -> None:
        function, self._has_forked = self._inner_function(fork.body, fork.counter), True
        self._emit(
            f"call void %run_tasks(ptr {function}, ptr %table, {typed(fork.tasks)}, i64 {fork.threads})"
        )

    def _call_module(self, call: ir.Call) -> None:
        if id(call.body) not in self._called:
            self._called[id(call.body)] = self._inner_function(call.body)
        table = f"%table{next(self._numbers)}"
        self._tables.append(f"  {table} = alloca ptr, i64 {len(call.table)}")
        for slot, address in enumerate(call.table):
            entry = self._temporary(f"getelementptr ptr, ptr {table}, i64 {slot}")
            self._emit(f"store ptr {self._pointer(address)}, ptr {entry}")
        self._emit(f"call void {self._called[id(call.body)]}(ptr {table}, i64 0, i64 0, i64 1)")

    def _buffer_pointers(self) -> Iterable[str]:
        """Yields the instructions that find the start of each buffer that the function used."""
        for buffer, pointer in self._used.items():
            yield f"  {pointer}.slot = getelementptr ptr, ptr %table, i64 {buffer.slot} ; {buffer.name}"
            yield f"  {pointer}.arena = load ptr, ptr {pointer}.slot"
            start, stride = str(buffer.offset_bytes), str(buffer.thread_bytes)
            if symbol := buffer.symbol:
                if symbol not in self._defined:
                    self.declarations[f"@{symbol} = external constant [2 x i64]"] = None
                start, stride = f"{pointer}.start", f"{pointer}.stride"
                yield f"  {start} = load i64, ptr @{symbol}"
                yield f"  {stride} = load i64, ptr getelementptr (i64, ptr @{symbol}, i64 1)"
            yield f"  {pointer}.thread = mul i64 %thread, {stride}"
            yield f"  {pointer}.offset = add i64 {pointer}.thread, {start}"
            yield f"  {pointer} = getelementptr i8, ptr {pointer}.arena, i64 {pointer}.offset"

    def _emit(self, instruction: str, result: ir.Var | None = None) -> None:
        self._lines.append(f"  %{result.name} = {instruction}" if result else f"  {instruction}")

    def _temporary(self, instruction: str) -> str:
        """Emits an instruction whose result the IR has no variable for, and gives that result's name."""
        temporary = f"%t{next(self._numbers)}"
        self._lines.append(f"  {temporary} = {instruction}")
        return temporary

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    def _call(
        self, returned: str, function: str, arguments: Sequence[str], types: Sequence[str]
    ) -> str:
        """Declares an intrinsic, and gives the text of a call to it."""
        self.declarations[f"declare {returned} @llvm.{function}({', '.join(types)})"] = None
        listed = ", ".join(f"{kind} {value}" for kind, value in zip(types, arguments, strict=True))
        return f"call {returned} @llvm.{function}({listed})"

    def _block(self, block: ir.Block) -> None:
        """Prints a block's statements. What it yields is left to the loop or branch around it."""
        outer = self._pointers  # those made inside the block cannot be used after it
        self._pointers = dict(outer)
        for statement in block.statements:
            match statement:
                case ir.Let():
                    self._emit(self._operation(statement), statement.result)
                case ir.Load():
                    self._load(statement)
                case ir.Store():
                    self._store(statement)
                case ir.Prefetch(address, for_write) as prefetch:
                    arguments = [
                        self._pointer(address),
                        str(int(for_write)),
                        str(prefetch.locality),
                        _PREFETCH_DATA,
                    ]
                    self._emit(self._call("void", "prefetch.p0", arguments, ["ptr", *["i32"] * 3]))
                case ir.Fence():
                    self._emit('call void asm sideeffect "", "~{memory}"()')
                case ir.For(counter, trips, carried, initial, body, results):
                    last = self._loop(counter, "0", name(trips), carried, initial, body)
                    self._merge(results, [(body.yields, last)])
                case ir.If():
                    self._branch(statement)
                case ir.Fork():
                    self._fork(statement)
                case ir.Invoke(symbol, counters):
                    given = ["ptr %table", "i64 %thread", *map(typed, counters)]
                    self._emit(self._routine_call(symbol, *given))
                case ir.Call():
                    self._call_module(statement)
        self._pointers = outer

    def _loop(
        self,
        counter: ir.Var,
        first: str,
        end: str,
        carried: Sequence[ir.Var],
        initial: Sequence[ir.Value],
        body: ir.Block,
    ) -> str:
        """Prints a loop with its test at the bottom, and gives the label of the block that leaves it."""
        before, head, step = self._label, f"for.{counter.name}", f"%{counter.name}.next"
        self._emit(f"br label %{head}")
        self._start(head)
        phis_at = len(self._lines)
        self._block(body)
        last = self._label
        # The phis name the body's last block, so they can be written only now.
        self._lines[phis_at:phis_at] = [
            f"  %{counter.name} = phi i64 [{first}, %{before}], [{step}, %{last}]",
            *(
                f"  %{var.name} = phi {type_name(var.type)} "
                f"[{name(start)}, %{before}], [{name(new)}, %{last}]"
                for var, start, new in zip(carried, initial, body.yields, strict=True)
            ),
        ]
        self._emit(f"{step} = add nuw nsw i64 %{counter.name}, 1")
        again = self._temporary(f"icmp ne i64 {step}, {end}")
        self._emit(f"br i1 {again}, label %{head}, label %{head}.done")
        self._start(f"{head}.done")
        return last

    def _branch(self, statement: ir.If) -> None:
        """Prints both arms of a branch, and the phis that join their results."""
        label = f"if{next(self._numbers)}"
        self._emit(f"br {typed(statement.condition)}, label %{label}.then, label %{label}.else")
        arms = []
        for arm, block in (("then", statement.then), ("else", statement.otherwise)):
            self._start(f"{label}.{arm}")
            self._block(block)
            self._emit(f"br label %{label}.done")
            arms.append((block.yields, self._label))
        self._start(f"{label}.done")
        self._merge(statement.results, arms)

    def _merge(
        self, results: Sequence[ir.Var], arms: list[tuple[tuple[ir.Value, ...], str]]
    ) -> None:
        """Emits a phi for each result. An arm is the values that it yields, and the label it comes from."""
        for number, result in enumerate(results):
            incoming = ", ".join(f"[{name(values[number])}, %{label}]" for values, label in arms)
            self._emit(f"phi {type_name(result.type)} {incoming}", result)

    def _operation(self, let: ir.Let) -> str:
        """Gives the instruction that computes a `Let`, after emitting any that must come before it."""
        result, op, arguments, picks = let
        first, made = arguments[0], type_name(result.type)
        instructions = FLOAT_INSTRUCTIONS if first.type.is_float else INTEGER_INSTRUCTIONS
        if op in instructions:
            return f"{instructions[op]} {type_name(first.type)} {', '.join(map(name, arguments))}"
        if op in INTRINSICS:
            function = f"{INTRINSICS[op]}.{suffix(first.type)}"
            return self._call(
                made, function, [*map(name, arguments)], [type_name(first.type)] * len(arguments)
            )
        if op in SPELLINGS:
            return self._dot_product(let)
        if op.startswith(ir.LIBRARY):
            function = op.removeprefix(ir.LIBRARY) + ("f" if result.type.bits == 32 else "")
            self.declarations[
                f"declare {made} @{function}({', '.join([made] * len(arguments))})"
            ] = None
            return f"call {made} @{function}({', '.join(map(typed, arguments))})"
        if op == "join":
            vector = "poison"
            for lane, value in enumerate(arguments):
                vector = self._temporary(
                    f"insertelement {made} {vector}, {typed(value)}, i64 {lane}"
                )
            return f"freeze {made} {vector}"
        if op == "select":
            return f"select {', '.join(map(typed, arguments))}"
        if op == "not":
            return f"xor {typed(first)}, {name(ir.Literal(first.type, True))}"
        if op == "splat":
            single = self._temporary(f"insertelement {made} poison, {typed(first)}, i64 0")
            first_lane = f"<{result.type.lanes} x i32> zeroinitializer"
            return f"shufflevector {made} {single}, {made} poison, {first_lane}"
        if op == "shuffle":
            if len(picks) == 1:
                return f"extractelement {typed(first)}, i64 {picks[0]}"
            return f"shufflevector {typed(first)}, {typed(arguments[-1])}, {lane_numbers(picks)}"
        return f"{_conversion(op, first.type, result.type)} {typed(first)} to {made}"

    def _dot_product(self, let: ir.Let) -> str:
        """Gives a call of a dot product's intrinsic, whose factors have narrower lanes than the IR's."""
        spelling, own = SPELLINGS[let.op], type_name(let.result.type)
        bits = let.result.type.lanes * let.result.type.bits

        def vector_of(lane: str) -> str:
            return f"<{bits // _LANE_BITS[lane]} x {lane}>"

        *totals, first, second = let.arguments
        narrow = vector_of(spelling.llvm_factor)
        factors = [self._temporary(f"bitcast {typed(x)} to {narrow}") for x in (first, second)]
        returned = vector_of(spelling.llvm_result) if spelling.llvm_result else own
        types = [own] * len(totals) + [narrow] * len(factors)
        call = self._call(returned, spelling.llvm[bits // 8], [*map(name, totals), *factors], types)
        return f"bitcast {returned} {self._temporary(call)} to {own}"

    def _pointer(self, address: ir.Address) -> str:
        """Emits an address and gives its name. It is a vector of pointers if the lanes are spread."""
        buffer, base, offset, spread = address
        element = type_name(ir.Type(buffer.dtype))
        if (buffer, base) not in self._pointers:
            first = self._used.setdefault(buffer, f"%b{len(self._used)}")
            start = f"getelementptr {element}, ptr {first}, {typed(base)}"
            # LLVM's strength reduction cannot see through freeze. So it steps this one pointer, and
            # does not spend most of the compile weighing each constant offset from it.
            self._pointers[buffer, base] = self._temporary(f"freeze ptr {self._temporary(start)}")
        pointer = self._pointers[buffer, base]
        if offset:
            pointer = self._temporary(f"getelementptr {element}, ptr {pointer}, i64 {offset}")
        if spread:
            pointer = self._temporary(f"getelementptr {element}, ptr {pointer}, {typed(spread)}")
        return pointer

    def _load(self, load: ir.Load) -> None:
        """Prints a load as a plain one, a shorter plain one, a masked one or a gather."""
        result, address, mask = load
        made, pointer = type_name(result.type), self._pointer(address)
        alignment = result.type.bits // 8
        if mask is None and address.spread is None:
            self._emit(f"load {made}, ptr {pointer}, align {alignment}", result)
        elif (self._target.architecture != "x86_64" or alignment < 4) and (
            count := self._plain_prefix(address, mask)
        ):
            short = f"<{count} x {type_name(ir.Type(result.type.scalar))}>"
            loaded = self._temporary(f"load {short}, ptr {pointer}, align {alignment}")
            picks = lane_numbers(tuple(min(lane, count) for lane in range(result.type.lanes)))
            self._emit(f"shufflevector {short} {loaded}, {short} zeroinitializer, {picks}", result)
        else:
            function, pointers, lanes, enabled = _masked(
                "gather", "load", result.type, address, mask
            )
            arguments = [pointer, str(alignment), enabled, "zeroinitializer"]
            self._emit(
                self._call(made, function, arguments, [pointers, "i32", lanes, made]), result
            )

    def _store(self, store: ir.Store) -> None:
        """Prints a store as a streaming one, a plain one, a shorter plain one, a masked one or a scatter."""
        address, value, mask, stream = store
        pointer, alignment = self._pointer(address), value.type.bits // 8
        is_plain = mask is None and address.spread is None
        if stream and is_plain and alignment * value.type.lanes >= _STREAMED_BYTES:
            self._stream(pointer, value, alignment)
        elif is_plain:
            self._emit(f"store {typed(value)}, ptr {pointer}, align {alignment}")
        elif count := self._plain_prefix(address, mask):
            short = f"<{count} x {type_name(ir.Type(value.type.scalar))}>"
            kept = self._temporary(
                f"shufflevector {typed(value)}, {typed(value)}, {lane_numbers(tuple(range(count)))}"
            )
            self._emit(f"store {short} {kept}, ptr {pointer}, align {alignment}")
        else:
            function, pointers, lanes, enabled = _masked(
                "scatter", "store", value.type, address, mask
            )
            arguments = [name(value), pointer, str(alignment), enabled]
            self._emit(
                self._call(
                    "void", function, arguments, [type_name(value.type), pointers, "i32", lanes]
                )
            )

    def _stream(self, pointer: str, value: ir.Value, alignment: int) -> None:
        """Prints a store that bypasses the caches if its address is aligned, and is plain otherwise.

        It goes in 16-byte pieces, which is all that NumPy's alignment allows. The core joins them.
        """
        label, self._has_streamed = f"stream{next(self._numbers)}", True
        low_bits = self._temporary(f"ptrtoint ptr {pointer} to i4")
        aligned = self._temporary(f"icmp eq i4 {low_bits}, 0")
        self._emit(f"br i1 {aligned}, label %{label}.yes, label %{label}.no")
        operands = f"{typed(value)}, ptr {pointer}"
        streaming = f"store {operands}, align {_STREAMED_BYTES}, !nontemporal !{{i32 1}}"
        # Volatile keeps LLVM from merging the two stores into a plain one.
        plain = f"store volatile {operands}, align {alignment}"
        for arm, instruction in (("yes", streaming), ("no", plain)):
            self._start(f"{label}.{arm}")
            self._emit(instruction)
            self._emit(f"br label %{label}.done")
        self._start(f"{label}.done")

    def _plain_prefix(self, address: ir.Address, mask: ir.Value | None) -> int:
        """Gives how many leading lanes to move as a shorter vector in place of a masked one, or 0.

        That is done where masks are slow, if the mask is a constant that turns on only leading lanes.
        """
        if address.spread or not isinstance(mask, ir.Literal) or not isinstance(mask.value, tuple):
            return 0
        count = sum(mask.value) if list(mask.value) == sorted(mask.value, reverse=True) else 0
        # One lane always goes this way: LLVM 22 turns a narrowing masked store of it into a wide one.
        return count if count == 1 or not self._target.has_masks else 0


def _masked(
    spread_form: str, plain_form: str, kind: ir.Type, address: ir.Address, mask: ir.Value | None
) -> tuple[str, str, str, str]:
    """Gives a masked intrinsic's name, the types of its pointer and its mask, and the mask."""
    mask = mask or ir.Literal(ir.Type("bool", kind.lanes), True)
    if address.spread:
        function = f"masked.{spread_form}.{suffix(kind)}.v{kind.lanes}p0"
        pointers = f"<{kind.lanes} x ptr>"
    else:
        function, pointers = f"masked.{plain_form}.{suffix(kind)}.p0", "ptr"
    return function, pointers, type_name(mask.type), name(mask)


def _conversion(op: str, source: ir.Type, result: ir.Type) -> str:
    """Gives the instruction for a `convert` or a `bitcast`. Integers are signed."""
    if op == "bitcast":
        return op
    if source.is_float != result.is_float:
        return "fptosi" if source.is_float else "sitofp"
    widens = result.bits > source.bits
    if source.is_float:
        return "fpext" if widens else "fptrunc"
    return "sext" if widens else "trunc"
