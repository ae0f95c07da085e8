"""Lowers a GPU plan. Each launch becomes a grid, whose threads all run the same serial loops.

A nest's block loops become digits of the block's number, and its thread loops digits of the thread's
number. The code is that of one thread, with masks where the CPU has variants of its tile.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import cast

from codegen.builder import Builder, Hardware
from codegen.cuda.barriers import place_barriers
from codegen.cuda.formulas import has_int64_data
from codegen.cuda.loops import KernelContext, NestLowering
from codegen.cuda.memory import THREAD, Values
from codegen.ir import Block, BufferRef, Grid, Module, Value
from codegen.lowering.buffers import buffer_references
from codegen.lowering.conversions import in_memory
from codegen.lowering.sizes import fits, load_sizes, size_names
from tensor_ir.expression import indices_of
from tensor_ir.index import Given, Index, Wrapped
from tensor_ir.plan.gpu.access import address_of, turn_counter
from tensor_ir.plan.gpu.plan import GpuPlan, exchange_buffer
from tensor_ir.plan.nest import Nest
from tilewright_runtime.sizes import is_ranged, most

_NARROW_LIMIT = 2**30  # a kernel whose indices all stay below this computes them in 32 bits
_HEAVY_ACCUMULATORS = 32  # a thread with so many may take all the registers that it can get
_NO_SLOT = -1  # shared memory is not in the table


def lower_gpu(plan: GpuPlan) -> Module:
    """Gives the loop IR of a GPU plan, whose blocks hold a `Grid` for each launch."""
    bind, runs, buffers = Block([]), [], dict[BufferRef, None]()
    for own in cast("list[GpuPlan]", plan.with_pieces):
        outside = {name: buffer for name, buffer in own.buffers.items() if buffer.storage.is_global}
        references = buffer_references(own, outside)
        bind.statements.extend(_grid(own, launch, references) for launch in own.bind)
        runs.append(Block([_grid(own, launch, references) for launch in own.run]))
        buffers |= dict.fromkeys(references.values())
    tests = (fits(up_to, buffer_references(plan, {})) for up_to, _ in plan.pieces)
    return Module(tuple(buffers), bind, runs[0], tuple(zip(tests, runs[1:], strict=True)))


def _grid(plan: GpuPlan, launch: Nest, in_global_memory: Mapping[str, BufferRef]) -> Grid:
    """Lowers one launch, with the nests that are placed in it."""
    graph, geometry, nests = plan.graph, plan.geometries[launch.name], list(launch.walk())
    references = dict(in_global_memory)
    for name, offset in geometry.offsets.items():
        buffer = plan.buffers[name]
        references[name] = BufferRef(
            name, in_memory(buffer.dtype), _NO_SLOT, offset, shared_bytes=buffer.size_bytes
        )
    trips = {THREAD: geometry.threads}
    for nest in nests:
        trips |= plan.tiles[nest.name].trips
        trips[turn_counter(nest.name)] = plan.buffers[nest.write.tensor].copies
    hardware = Hardware(rounds_to_bfloat16=plan.target.has_tensor_cores, rounds_to_int32=True)
    kernel = KernelContext(plan, Builder(hardware), references, trips, geometry.threads)
    sized = size_names(graph) if launch in plan.run else []

    def emit(block: Value, thread: Value) -> Values:
        sizes = load_sizes(kernel.b, graph, references) if sized else {}
        return NestLowering(kernel, launch).emit_launch(sizes, block, thread)

    block, thread, body = kernel.b.kernel(emit)
    written = frozenset(name for n in nests for name in (n.write.tensor, exchange_buffer(n.name)))
    used = written | {*sized, *(read.tensor for nest in nests for read in nest.reads)}
    largest = max(_magnitude(at, trips) for nest in nests for at in _indices(plan, nest))
    return Grid(
        block,
        thread,
        geometry.blocks,
        geometry.threads,
        geometry.shared_bytes,
        place_barriers(body),
        buffers=tuple(reference for name, reference in references.items() if name in used),
        written=written | {source for output, source in graph.updates if output in written},
        dims=frozenset(dim.name for dim in graph.dims),
        trips=geometry.trips,
        is_narrow=max(largest, geometry.blocks) < _NARROW_LIMIT
        and not any(has_int64_data(plan, nest) for nest in nests),
        may_fill_registers=_may_fill_registers(plan, launch),
    )


def _may_fill_registers(plan: GpuPlan, launch: Nest) -> bool:
    """Tells whether a block is alone on its multiprocessor anyway, or has many accumulators.

    Left alone, ptxas may spill to fit one more block, even where no other block can come.
    """
    geometry, target = plan.geometries[launch.name], plan.target
    is_alone = (
        target.resident_blocks(geometry.threads, 1, geometry.shared_bytes) == 1
        or geometry.blocks <= target.multiprocessors
    )
    return is_alone or any(
        nest.reducer and plan.tiles[nest.name].results >= _HEAVY_ACCUMULATORS
        for nest in launch.walk()
    )


def _indices(plan: GpuPlan, nest: Nest) -> Iterator[Index]:
    """Yields every index that the nest computes."""
    positions = plan.tiles[nest.name].positions
    yield from (at + nest.extents[axis] for axis, at in positions.items())
    yield from (limit for covered in nest.space.ranges.values() for limit in covered.limits)
    yield from (Index((), dim.most) for dim in plan.graph.dims)
    for step in (*nest.formula.steps, *(nest.epilogue.steps if nest.epilogue else ())):
        yield from (at.substitute(positions) for at in indices_of(step))
    for read in (*nest.reads, nest.write):
        yield address_of(plan.buffers[read.tensor], read, positions)


def _magnitude(expression: Index, trips: Mapping[str, int]) -> int:
    """Gives a bound on every value that arises while the expression is computed."""
    total = abs(expression.offset)
    for atom, scale in expression.terms:
        if isinstance(atom, Wrapped):
            reach = max(map(abs, atom.bounds(trips)))
            inner, by = _magnitude(atom.inner, trips), most(atom.by)
            if is_ranged([atom.by]) and atom.inner.bounds(trips)[0] < 0:
                inner *= by  # so many whole multiples are added before it is divided
            total += abs(scale) * reach + 2 * inner + 2 * by
        elif isinstance(atom, Given):
            total += abs(scale) * max(map(abs, atom.bounds(trips)))
        else:
            total += abs(scale) * trips[atom]
    return total
