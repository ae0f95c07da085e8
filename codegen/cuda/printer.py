"""Prints loop IR as CUDA C++. Every value is a local variable, which ptxas keeps in registers."""

from collections.abc import Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from codegen import ir
from codegen.cuda.expressions import SCALARS, c_expression, c_type, c_value
from tensor_ir.schedule import UpTo
from tilewright_runtime.gpu.binary import Launch, SizedLaunches
from tilewright_runtime.sizes import is_ranged


class Source(NamedTuple):
    """The CUDA text of a plan, with the launches of its kernels for `bind` and for `run`, in order."""

    text: str
    bind: tuple[Launch, ...]
    run: tuple[Launch, ...]
    sizing: SizedLaunches


def print_cuda(module: ir.Module, limits: Sequence[UpTo] = ()) -> Source:
    """Prints the prelude, and then a kernel for each grid of the module. `limits` are its pieces'."""
    parts = [resources.files(__package__).joinpath("prelude.cuh").read_text()]
    trips: dict[str, tuple[int, ...]] = {}

    def printed(entry: str, block: ir.Block) -> Iterator[Launch]:
        for number, grid in enumerate(block.statements):
            assert isinstance(grid, ir.Grid)
            name = f"tw_{entry}_{number}"
            parts.append("\n".join(_KernelPrinter(grid).lines(name)) + "\n")
            if is_ranged(grid.trips):
                trips[name] = grid.trips
            arguments = tuple((b.slot, b.offset_bytes) for b in grid.buffers if not b.shared_bytes)
            yield Launch(name, grid.blocks, grid.threads, grid.shared_bytes, arguments)

    bind, run = tuple(printed("bind", module.bind)), tuple(printed("run", module.run))
    runs = [tuple(printed(f"piece{n}", block)) for n, (_, block) in enumerate(module.pieces)]
    pieces = tuple(zip(limits, runs, strict=True))
    return Source("\n".join(parts), bind, run, SizedLaunches(pieces, tuple(trips.items())))


class _KernelPrinter:
    """Prints one grid as a `__global__` function."""

    def __init__(self, grid: ir.Grid) -> None:
        self._grid = grid
        # Buffers are named by canonical ids, so none of the caller's text reaches the code.
        self._names = {b.name: b.name.replace(".", "_") for b in grid.buffers}

    def lines(self, name: str) -> Iterator[str]:
        """Yields the function's lines. Its parameters are the dims and the buffers in global memory."""
        grid, parameters, pointers = self._grid, [], []
        for buffer in grid.buffers:
            scalar, label = SCALARS[buffer.dtype], self._names[buffer.name]
            if buffer.shared_bytes:
                place = f"{buffer.offset_bytes}, {buffer.shared_bytes}"
                pointers.append(f"  {scalar}* const {label} = tw::shared<{scalar}>({place});")
            elif buffer.name in grid.dims:
                parameters.append(f"const {scalar} {label}_value")
                pointers.append(f"  const {scalar}* const {label} = &{label}_value;")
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
        yield from pointers
        yield f"  [[maybe_unused]] const index {grid.block.name} = blockIdx.x;"
        yield f"  [[maybe_unused]] const index {grid.thread.name} = threadIdx.x;"
        yield from self._block(grid.body, ())
        yield "}"

    def _block(self, block: ir.Block, targets: Sequence[ir.Var]) -> Iterator[str]:
        """Yields a block's indented lines. The last of them assign what it yields to `targets`."""
        for statement in block.statements:
            yield from ("  " + line for line in self._statement(statement))
        for target, value in zip(targets, block.yields, strict=True):
            yield f"  {target.name} = {c_value(value)};"

    def _pointer(self, address: ir.Address) -> str:
        offset = f" + {address.offset}" if address.offset else ""
        return f"{self._names[address.buffer.name]} + ({c_value(address.base)}{offset})"

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(result):
                expression = c_expression(statement, self._grid.is_narrow)
                yield f"const {c_type(result.type)} {result.name} = {expression};"
            case ir.Load(result, address, mask):
                kind, pointer = c_type(result.type), self._pointer(address)
                lanes = result.type.lanes
                loaded = f"tw::load<{lanes}>({pointer})" if lanes > 1 else f"*({pointer})"
                if mask is None:
                    yield f"const {kind} {result.name} = {loaded};"
                else:
                    yield f"{kind} {result.name}{{}}; if ({c_value(mask)}) {result.name} = {loaded};"
            case ir.Store(address, value, mask):
                pointer, guard = self._pointer(address), f"if ({c_value(mask)}) " if mask else ""
                if value.type.lanes > 1:
                    yield f"{guard}tw::store({pointer}, {c_value(value)});"
                else:
                    yield f"{guard}*({pointer}) = {c_value(value)};"
            case ir.For(counter, trips, carried, initial, body, results):
                for variable, start in zip(carried, initial, strict=True):
                    yield f"{c_type(variable.type)} {variable.name} = {c_value(start)};"
                n = counter.name
                yield f"for (index {n} = 0; {n} < {c_value(trips)}; ++{n}) {{"
                yield from self._block(body, carried)
                yield "}"
                for result, variable in zip(results, carried, strict=True):
                    yield f"const {c_type(result.type)} {result.name} = {variable.name};"
            case ir.If(condition, then, otherwise, results):
                yield from _declared(results)
                yield f"if ({c_value(condition)}) {{"
                yield from self._block(then, results)
                if otherwise.statements or results:
                    yield "} else {"
                    yield from self._block(otherwise, results)
                yield "}"
            case ir.Exit(condition):
                yield f"if ({c_value(condition)}) return;"
            case ir.Intrinsic(results, name, constants, arguments):
                yield from _declared(results)
                given = [
                    self._pointer(a) if isinstance(a, ir.Address) else c_value(a) for a in arguments
                ]
                template = f"<{', '.join(str(int(n)) for n in constants)}>" if constants else ""
                yield f"tw::{name}{template}({', '.join([r.name for r in results] + given)});"
            case _:
                raise AssertionError(f"{type(statement).__name__} has no CUDA form")


def _declared(variables: Sequence[ir.Var]) -> list[str]:
    return [" ".join(f"{c_type(v.type)} {v.name};" for v in variables)] if variables else []
