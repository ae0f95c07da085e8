"""Prints loop IR as CUDA C++. Every value is a local variable, which ptxas keeps in registers."""

import math
import struct
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from codegen import ir
from tilewright_runtime.gpu.binary import Launch

_SCALARS = {
    "bool": "bool", "int8": "signed char", "int16": "short", "int32": "int", "int64": "index",
    "float16": "tw::half", "float32": "float", "float64": "double",
}  # fmt: skip
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "shl": "<<", "shr": ">>",
    "and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_WRAPPING = ("add", "sub", "mul", "shl")
# A value must have the same bits wherever it is computed. NVRTC and nvcc would fuse `a * b + c` in some
# places only, but they never fuse intrinsics such as `__fmul_rn`, whatever their flags.
_UNFUSED = ("add", "sub", "mul")
_RENAMED = {"abs": "fabs", "round": "rint"}
_BITCASTS = {"float32": "__int_as_float", "int32": "__float_as_int"}


class Source(NamedTuple):
    """The CUDA text of a plan, with the launches of its kernels for `bind` and for `run`, in order."""

    text: str
    bind: tuple[Launch, ...]
    run: tuple[Launch, ...]


def print_cuda(module: ir.Module) -> Source:
    """Prints the prelude, and then a kernel for each grid of the module."""
    parts = [resources.files(__package__).joinpath("prelude.cuh").read_text()]
    launches: dict[str, list[Launch]] = {"bind": [], "run": []}
    for entry, block in (("bind", module.bind), ("run", module.run)):
        for number, grid in enumerate(block.statements):
            assert isinstance(grid, ir.Grid)
            name = f"tw_{entry}_{number}"
            parts.append("\n".join(_KernelPrinter(grid).lines(name)) + "\n")
            arguments = tuple((b.slot, b.offset_bytes) for b in grid.buffers if not b.shared_bytes)
            launches[entry].append(
                Launch(name, grid.blocks, grid.threads, grid.shared_bytes, arguments)
            )
    return Source("\n".join(parts), tuple(launches["bind"]), tuple(launches["run"]))


def c_type(kind: ir.Type) -> str:
    scalar = _SCALARS[kind.scalar]
    return scalar if kind.lanes == 1 else f"tw::vector<{scalar}, {kind.lanes}>"


def _float(value: float, scalar: str) -> str:
    """Spells a float constant, first rounded to its type."""
    if scalar == "float32":
        limit = float.fromhex("0x1.ffffffp127")  # from here on it rounds to infinity
        value = math.copysign(math.inf, value) if abs(value) >= limit else value
        (value,) = struct.unpack("f", struct.pack("f", value))
    if math.isfinite(value):
        return f"({value:.9e}f)" if scalar == "float32" else f"({value!r})"
    if math.isnan(value):
        special = "__int_as_float(0x7fc00000)"
    else:
        special = "-__int_as_float(0x7f800000)" if value < 0 else "__int_as_float(0x7f800000)"
    return f"{_SCALARS[scalar]}({special})"


def _value(value: ir.Value) -> str:
    """Spells a variable or a constant."""
    if isinstance(value, ir.Var):
        return value.name
    scalar, number = value.type.scalar, value.value
    assert not isinstance(number, tuple)
    if scalar == "float16":
        return f"tw::to_half({_float(float(number), 'float32')})"
    if value.type.is_float:
        return _float(float(number), scalar)
    if scalar == "bool":
        return "true" if number else "false"
    if scalar == "int64" and abs(number) < 2**31:
        return str(int(number)) if number >= 0 else f"({int(number)})"
    return f"static_cast<{_SCALARS[scalar]}>({int(number)}LL)"


def _expression(let: ir.Let) -> str:
    """Gives the expression that computes a `Let`."""
    op, kind, given = let.op, let.result.type, let.arguments[-1].type
    operands = [_value(argument) for argument in let.arguments]
    if op in _WRAPPING and kind.scalar == "int32":  # signed overflow would be undefined
        return f"int(unsigned({operands[0]}) {_INFIX[op]} unsigned({operands[1]}))"
    if op in ("div", "mod") and not kind.is_float:  # never negative, and cheaper unsigned
        return f"index(natural({operands[0]}) {_INFIX[op]} natural({operands[1]}))"
    if op in _UNFUSED and kind.is_float:
        return f"__{'f' if kind.scalar == 'float32' else 'd'}{op}_rn({', '.join(operands)})"
    if op in _INFIX:
        return f"{operands[0]} {_INFIX[op]} {operands[1]}"
    match op:
        case "neg":
            return f"-{operands[0]}"
        case "not":
            return f"!{operands[0]}"
        case "select":
            return "{} ? {} : {}".format(*operands)
        case "min" | "max":
            exact = "" if kind.is_float else f"<{c_type(kind)}>"
            return f"tw::{op}imum{exact}({operands[0]}, {operands[1]})"
        case "convert" if kind.scalar == "float16":
            return f"tw::to_half({operands[0]})"
        case "convert" if given.scalar == "float16":
            return f"tw::to_float({operands[0]})"
        case "convert":
            return f"static_cast<{c_type(kind)}>({operands[0]})"
        case "bitcast":
            return f"{_BITCASTS[kind.scalar]}({operands[0]})"
        case "shuffle":
            return f"{operands[0]}.at[{let.picks[0]}]"
        case "join":
            return "{{" + ", ".join(operands) + "}}"
    suffix = "f" if kind.scalar == "float32" else ""
    return f"{_RENAMED.get(op, op)}{suffix}({', '.join(operands)})"


class _KernelPrinter:
    """Prints one grid as a `__global__` function."""

    def __init__(self, grid: ir.Grid) -> None:
        self._grid = grid
        # Buffers are named by canonical ids, so none of the caller's text reaches the code.
        self._names = {b.name: b.name.replace(".", "_") for b in grid.buffers}

    def lines(self, name: str) -> Iterator[str]:
        """Yields the function's lines. Its parameters are the buffers that lie in global memory."""
        grid, parameters, shared = self._grid, [], []
        for buffer in grid.buffers:
            scalar, label = _SCALARS[buffer.dtype], self._names[buffer.name]
            if buffer.shared_bytes:
                place = f"{buffer.offset_bytes}, {buffer.shared_bytes}"
                shared.append(f"  {scalar}* const {label} = tw::shared<{scalar}>({place});")
            elif buffer.name in grid.written:
                parameters.append(f"{scalar}* {label}")
            else:
                parameters.append(f"const {scalar}* __restrict__ {label}")
        bounds = f"{grid.threads}, 1" if grid.may_fill_registers else grid.threads
        yield f'extern "C" __global__ void __launch_bounds__({bounds})'
        yield f"{name}({', '.join(parameters)}) {{"
        width = "int" if grid.is_narrow else "long long"
        yield f"  using index = {width};"
        yield f"  using natural [[maybe_unused]] = unsigned {width};"
        yield from shared
        yield f"  [[maybe_unused]] const index {grid.block.name} = blockIdx.x;"
        yield f"  [[maybe_unused]] const index {grid.thread.name} = threadIdx.x;"
        yield from self._block(grid.body, ())
        yield "}"

    def _block(self, block: ir.Block, targets: Sequence[ir.Var]) -> Iterator[str]:
        """Yields a block's indented lines. The last of them assign what it yields to `targets`."""
        for statement in block.statements:
            yield from ("  " + line for line in self._statement(statement))
        for target, value in zip(targets, block.yields, strict=True):
            yield f"  {target.name} = {_value(value)};"

    def _pointer(self, address: ir.Address) -> str:
        offset = f" + {address.offset}" if address.offset else ""
        return f"{self._names[address.buffer.name]} + ({_value(address.base)}{offset})"

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(result):
                yield f"const {c_type(result.type)} {result.name} = {_expression(statement)};"
            case ir.Load(result, address, mask):
                kind, pointer = c_type(result.type), self._pointer(address)
                lanes = result.type.lanes
                loaded = f"tw::load<{lanes}>({pointer})" if lanes > 1 else f"*({pointer})"
                if mask is None:
                    yield f"const {kind} {result.name} = {loaded};"
                else:
                    yield f"{kind} {result.name}{{}}; if ({_value(mask)}) {result.name} = {loaded};"
            case ir.Store(address, value, mask):
                pointer, guard = self._pointer(address), f"if ({_value(mask)}) " if mask else ""
                if value.type.lanes > 1:
                    yield f"{guard}tw::store({pointer}, {_value(value)});"
                else:
                    yield f"{guard}*({pointer}) = {_value(value)};"
            case ir.For(counter, trips, carried, initial, body, results):
                for variable, start in zip(carried, initial, strict=True):
                    yield f"{c_type(variable.type)} {variable.name} = {_value(start)};"
                n = counter.name
                yield f"for (index {n} = 0; {n} < {_value(trips)}; ++{n}) {{"
                yield from self._block(body, carried)
                yield "}"
                for result, variable in zip(results, carried, strict=True):
                    yield f"const {c_type(result.type)} {result.name} = {variable.name};"
            case ir.If(condition, then, otherwise, results):
                yield from _declared(results)
                yield f"if ({_value(condition)}) {{"
                yield from self._block(then, results)
                if otherwise.statements or results:
                    yield "} else {"
                    yield from self._block(otherwise, results)
                yield "}"
            case ir.Exit(condition):
                yield f"if ({_value(condition)}) return;"
            case ir.Intrinsic(results, name, constants, arguments):
                yield from _declared(results)
                given = [
                    self._pointer(a) if isinstance(a, ir.Address) else _value(a) for a in arguments
                ]
                template = f"<{', '.join(str(int(n)) for n in constants)}>" if constants else ""
                yield f"tw::{name}{template}({', '.join([r.name for r in results] + given)});"
            case _:
                raise AssertionError(f"{type(statement).__name__} has no CUDA form")


def _declared(variables: Sequence[ir.Var]) -> list[str]:
    return [" ".join(f"{c_type(v.type)} {v.name};" for v in variables)] if variables else []
