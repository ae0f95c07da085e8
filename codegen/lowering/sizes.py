"""Loads a call's run-time sizes, and tests them against the limits of a schedule's pieces."""

from collections.abc import Mapping, Sequence

from codegen.builder import TRUE, Builder, index
from codegen.ir import Address, Block, BufferRef, Value
from codegen.lowering.conversions import widened
from tensor_ir.graph import Graph
from tensor_ir.schedule import UpTo
from tilewright_runtime.sizes import Dim, dims_of


def load_sizes(b: Builder, graph: Graph, references: Mapping[str, BufferRef]) -> dict[str, Value]:
    """Gives the value of each dim by its name, and of each input that says where an update lies."""
    values = {dim.name: b.load(Address(references[dim.name], index(0)), 1) for dim in graph.dims}
    for name, least, most in _region_dims(graph):
        if name not in values:
            stored = b.load(Address(references[name], index(0)), 1)
            value = b.convert(widened(b, stored, graph.dtypes[name], graph.dtype), "int64")
            values[name] = b.op("min", b.op("max", value, least), most)
    return values


def size_names(graph: Graph) -> list[str]:
    """Names all that `load_sizes` reads."""
    return [dim.name for dim in (*graph.dims, *_region_dims(graph))]


def _region_dims(graph: Graph) -> Sequence[Dim]:
    ends = (end for stage in graph.stages for interval in stage.region for end in interval[1:])
    return dims_of(*ends)


def fits(up_to: UpTo, references: Mapping[str, BufferRef]) -> Block:
    """Gives a block that yields 1 if the call's sizes are within a piece's limits, and else 0."""
    b = Builder()

    def test() -> Value:
        tests = [b.op("le", b.load(Address(references[n], index(0)), 1), most) for n, most in up_to]
        return b.op("select", b.all_of(tests) or TRUE, index(1), index(0))

    return b.function(test)
