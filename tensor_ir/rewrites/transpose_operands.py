"""Copies a product's narrow operands so that its longest reduced axis is contiguous in them.

    Y[y,f] = sum over r,c of X[y+r,c] * W[f,c,r]
    becomes   Y.transposed1[d0,d2,d1] = W[d0,d1,d2]
              Y[y,f] = sum over r,c of X[y+r,c] * Y.transposed1[f,r,c]

A GPU fetches ahead only in aligned pieces of at least a word. A window's axis is too short for
those, or shifts them off their alignment. The copy keeps the narrow dtype, and that of a constant
is made once, in bind.
"""

from collections.abc import Set
from dataclasses import replace

from tensor_ir.expression import Axis, Call, Read, read_at
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.targets.gpu import ACCESS_BYTES
from tilewright_runtime.tensors import DTYPE_BYTES

_NARROW = ("float16", "bfloat16", "int8")


def transpose_operands(graph: Graph, chosen: Set[str]) -> Graph:
    """Gives each chosen product a transposed copy of each operand that has no long, aligned rows."""
    return graph.with_replaced_stages(chosen, lambda stage: _with_copies(graph, stage))


def _with_copies(graph: Graph, stage: FlatStage) -> list[FlatStage]:
    """Gives the stage's transposed copies, and then the stage as it reads them."""
    match stage.body:
        case Call("mul", (Read() as first, Read() as second)) if stage.reducer == "sum":
            operands = [first, second]
        case _:
            return []
    if len(stage.reduced) < 2:
        return []  # there is no window
    inner = max(stage.reduced, key=lambda axis: axis.extent).name
    copies = []
    for number, read in enumerate(operands):
        dtype, axes = _narrow_dtype(graph, read), [index.variable for index in read.indices]
        if not dtype or inner not in axes:
            continue
        piece, shape = ACCESS_BYTES // DTYPE_BYTES[dtype], graph.shapes[read.tensor]
        last = axes.index(inner)
        if (axes[-1] and shape[-1] % piece == 0) or shape[last] % piece:
            continue  # its rows are good already, or would be no better
        order = sorted(range(len(shape)), key=lambda dimension: dimension == last)
        own = tuple(Axis(f"d{dimension}", extent) for dimension, extent in enumerate(shape))
        name = unused_id(f"{stage.name}.transposed{number}", graph.stage)
        body = read_at(read.tensor, own)
        copies.append(FlatStage(name, tuple(own[d] for d in order), body, stored_as=dtype))
        operands[number] = Read(name, tuple(read.indices[d] for d in order))
    return [*copies, replace(stage, body=Call("mul", tuple(operands)))]


def _narrow_dtype(graph: Graph, read: Read) -> str | None:
    """Gives the dtype of the narrow input that a read takes, directly or from a copy padded with zeros."""
    if read.border:
        return None
    source = graph.stage.get(read.tensor)
    if source and not source.reducer and isinstance(source.body, Read) and not source.body.fill:
        read = source.body
    dtype = graph.dtypes[read.tensor]
    return dtype if dtype in _NARROW and read.tensor not in graph.stage else None
