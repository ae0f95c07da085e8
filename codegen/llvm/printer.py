"""Prints loop IR as LLVM text that needs no optimiser, only LLVM's back end.

void tw_bind(void **table, parallel_for *run_tasks)
void tw_run(void **table, parallel_for *run_tasks)

typedef void tasks(void **table, int64 thread, int64 first, int64 end);
typedef void parallel_for(tasks *body, void **table, int64 count, int64 threads);
"""

import itertools
from collections.abc import Iterable, Sequence

from codegen import ir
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
from tilewright_runtime.cpu.loader import BIND_SYMBOL, RUN_SYMBOL
from tilewright_runtime.cpu.machine_code import BASE_CPUS


def print_module(module: ir.Module, target: Target) -> str:
    printer = _Printer(module, target)
    printer.entry_point(BIND_SYMBOL, module.bind)
    printer.entry_point(RUN_SYMBOL, module.run)
    features = ",".join(f"+{feature}" for feature in target.features)
    attributes = (
        f'attributes #0 = {{ nounwind "target-cpu"="{BASE_CPUS[target.architecture]}" '
        f'"tune-cpu"="{target.cpu}" "target-features"="{features}" }}'
    )
    triple = f'target triple = "{target.architecture}-unknown-linux-gnu"'
    return "\n\n".join(
        [triple, *printer.functions, "\n".join(printer.declarations), attributes, ""]
    )


class _Printer:
    def __init__(self, module: ir.Module, target: Target) -> None:
        self._target = target
        self._buffer_names = {buffer: f"%b{n}" for n, buffer in enumerate(module.buffers)}
        self._numbers = itertools.count()
        self.functions: list[str] = []
        self.declarations: dict[str, None] = {}
        self._lines: list[str] = []
        self._label = ""
        self._has_streamed = False
        self._used: dict[ir.BufferRef, None] = {}
        self._pointers: dict[tuple[ir.BufferRef, ir.Value], str] = {}

    def entry_point(self, symbol: str, block: ir.Block) -> None:
        """Each run of serial statements, and each parallel loop, becomes a function of its own."""
        calls = []
        for is_parallel, run in itertools.groupby(
            block.statements, lambda s: isinstance(s, ir.Parallel)
        ):
            statements = list(run)
            if not is_parallel:
                calls.append(
                    f"call void {self._tasks(ir.Block(statements))}(ptr %table, i64 0, i64 0, i64 1)"
                )
            for loop in (s for s in statements if isinstance(s, ir.Parallel)):
                tasks = self._tasks(loop.body, loop.task)
                calls.append(
                    f"call void %run_tasks(ptr {tasks}, ptr %table, i64 {loop.tasks}, i64 {loop.threads})"
                )
        body = "".join(f"  {call}\n" for call in calls)
        self.functions.append(
            f"define void @{symbol}(ptr %table, ptr %run_tasks) #0 {{\n{body}  ret void\n}}"
        )

    def _tasks(self, body: ir.Block, task: ir.Var | None = None) -> str:
        symbol = f"@tasks{len(self.functions)}"
        self._lines, self._label, self._used, self._pointers = [], "entry", {}, {}
        if task is None:
            self._block(body)
        else:
            self._loop(task, "%first", "%end", (), (), body)
        if self._has_streamed:  # such stores are not ordered with the signal that a task is done
            self._emit("fence seq_cst")
            self._has_streamed = False
        header = (
            f"define internal void {symbol}(ptr %table, i64 %thread, i64 %first, i64 %end) #0 {{"
        )
        lines = [header, "entry:", *self._buffer_pointers(), *self._lines, "  ret void", "}"]
        self.functions.append("\n".join(lines))
        return symbol

    def _buffer_pointers(self) -> Iterable[str]:
        for buffer in self._used:
            pointer = self._buffer_names[buffer]
            yield f"  {pointer}.slot = getelementptr ptr, ptr %table, i64 {buffer.slot} ; {buffer.name}"
            yield f"  {pointer}.arena = load ptr, ptr {pointer}.slot"
            yield f"  {pointer}.thread = mul i64 %thread, {buffer.thread_bytes}"
            yield f"  {pointer}.offset = add i64 {pointer}.thread, {buffer.offset_bytes}"
            yield f"  {pointer} = getelementptr i8, ptr {pointer}.arena, i64 {pointer}.offset"

    def _emit(self, instruction: str, result: ir.Var | None = None) -> None:
        self._lines.append(f"  %{result.name} = {instruction}" if result else f"  {instruction}")

    def _temporary(self, instruction: str) -> str:
        temporary = f"%t{next(self._numbers)}"
        self._lines.append(f"  {temporary} = {instruction}")
        return temporary

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    def _call(
        self, returned: str, function: str, arguments: Sequence[str], types: Sequence[str]
    ) -> str:
        self.declarations[f"declare {returned} @llvm.{function}({', '.join(types)})"] = None
        listed = ", ".join(f"{kind} {value}" for kind, value in zip(types, arguments, strict=True))
        return f"call {returned} @llvm.{function}({listed})"

    def _block(self, block: ir.Block) -> None:
        outer = self._pointers
        self._pointers = dict(outer)
        for statement in block.statements:
            match statement:
                case ir.Let():
                    self._emit(self._operation(statement), statement.result)
                case ir.Load():
                    self._load(statement)
                case ir.Store():
                    self._store(statement)
                case ir.Prefetch(address, for_write):
                    arguments = [self._pointer(address), str(int(for_write)), "3", "1"]
                    self._emit(self._call("void", "prefetch.p0", arguments, ["ptr", *["i32"] * 3]))
                case ir.Fence():
                    self._emit('call void asm sideeffect "", "~{memory}"()')
                case ir.For(counter, trips, carried, initial, body, results):
                    last = self._loop(counter, "0", name(trips), carried, initial, body)
                    self._merge(results, [(body.yields, last)])
                case ir.If():
                    self._branch(statement)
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
        """Gives the label of the block that leaves the loop."""
        before, head, step = self._label, f"for.{counter.name}", f"%{counter.name}.next"
        self._emit(f"br label %{head}")
        self._start(head)
        phis_at = len(self._lines)
        self._block(body)
        last = self._label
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
        for number, result in enumerate(results):
            incoming = ", ".join(f"[{name(values[number])}, %{label}]" for values, label in arms)
            self._emit(f"phi {type_name(result.type)} {incoming}", result)

    def _operation(self, let: ir.Let) -> str:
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

    def _pointer(self, address: ir.Address) -> str:
        buffer, base, offset, spread = address
        element = type_name(ir.Type(buffer.dtype))
        self._used[buffer] = None
        if (buffer, base) not in self._pointers:
            start = f"getelementptr {element}, ptr {self._buffer_names[buffer]}, {typed(base)}"
            # LLVM's strength reduction cannot see through freeze. So it steps this one pointer, and
            # does not spend most of the compile weighing each constant offset from it.
            self._pointers[buffer, base] = self._temporary(f"freeze ptr {self._temporary(start)}")
        pointer = self._pointers[buffer, base]
        if offset:
            pointer = self._temporary(f"getelementptr {element}, ptr {pointer}, i64 {offset}")
        return (
            self._temporary(f"getelementptr {element}, ptr {pointer}, {typed(spread)}")
            if spread
            else pointer
        )

    def _load(self, load: ir.Load) -> None:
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
        address, value, mask, stream = store
        pointer, alignment = self._pointer(address), value.type.bits // 8
        if (
            stream
            and mask is None
            and address.spread is None
            and alignment * value.type.lanes >= 16
        ):
            self._stream(pointer, value, alignment)
        elif mask is None and address.spread is None:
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
        """In 16-byte pieces, which is all that NumPy's alignment allows. The core joins them."""
        label, self._has_streamed = f"stream{next(self._numbers)}", True
        low_bits = self._temporary(f"ptrtoint ptr {pointer} to i4")
        aligned = self._temporary(f"icmp eq i4 {low_bits}, 0")
        self._emit(f"br i1 {aligned}, label %{label}.yes, label %{label}.no")
        for arm, ending in (("yes", "16, !nontemporal !{i32 1}"), ("no", alignment)):
            self._start(f"{label}.{arm}")
            # Volatile keeps LLVM from merging the two stores into a plain one.
            self._emit(
                f"store {'volatile ' * (arm == 'no')}{typed(value)}, ptr {pointer}, align {ending}"
            )
            self._emit(f"br label %{label}.done")
        self._start(f"{label}.done")

    def _plain_prefix(self, address: ir.Address, mask: ir.Value | None) -> int:
        """Where masks are slow, a fixed count of leading lanes is moved as a shorter vector."""
        if address.spread or not isinstance(mask, ir.Literal) or not isinstance(mask.value, tuple):
            return 0
        count = sum(mask.value) if list(mask.value) == sorted(mask.value, reverse=True) else 0
        # One lane always goes this way: LLVM 22 turns a narrowing masked store of it into a wide one.
        return count if count == 1 or not self._target.has_masks else 0


def _masked(
    spread_form: str, plain_form: str, kind: ir.Type, address: ir.Address, mask: ir.Value | None
) -> tuple[str, str, str, str]:
    """The intrinsic's name, the types of its pointer and its mask, and the mask."""
    mask = mask or ir.Literal(ir.Type("bool", kind.lanes), True)
    if address.spread:
        function, pointers = (
            f"masked.{spread_form}.{suffix(kind)}.v{kind.lanes}p0",
            f"<{kind.lanes} x ptr>",
        )
    else:
        function, pointers = f"masked.{plain_form}.{suffix(kind)}.p0", "ptr"
    return function, pointers, type_name(mask.type), name(mask)


def _conversion(op: str, source: ir.Type, result: ir.Type) -> str:
    widens = result.bits > source.bits
    if op == "bitcast":
        return op
    if source.is_float:
        return "fptosi" if not result.is_float else "fpext" if widens else "fptrunc"
    return "sitofp" if result.is_float else "sext" if widens else "trunc"
