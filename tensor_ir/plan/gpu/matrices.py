"""The rules for tensor cores: which sums may use them, and what that asks of loops and panels."""

from collections.abc import Mapping

from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Read
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.instructions.matching import can_accumulate, factors_of
from tensor_ir.instructions.table import GPU_INSTRUCTIONS
from tensor_ir.instructions.values import HALVES, exact_dtype
from tensor_ir.plan.gpu.tile import MATRIX_COLUMNS, MATRIX_DEPTHS, MATRIX_ROWS, Matrix, Tile
from tensor_ir.plan.nest import Buffer, Nest
from tensor_ir.schedule import LoopKind, StageSchedule
from tensor_ir.softmax import SOFTMAX_REDUCERS
from tensor_ir.targets.gpu import ACCESS_BYTES, GpuTarget
from tilewright_runtime.tensors import DTYPE_BYTES


def matrix_dtype(graph: Graph, stage: FlatStage) -> str | None:
    """Gives the dtype in which tensor cores may take both factors; None if they cannot run the stage."""
    is_of_two_reads = list(factors_of(stage)) == stage.reads and len(stage.reads) == 2
    if not (is_of_two_reads or stage.reducer in SOFTMAX_REDUCERS):
        return None
    reduced = {axis.name for axis in stage.reduced}
    if not all(reduced <= set(read.variables()) for read in stage.reads):
        return None
    factors = stage.reads[:2]
    if stage.reducer in SOFTMAX_REDUCERS:  # its weights may be rounded as its results will be
        dtype, factors = exact_dtype(graph, factors[1]), [factors[1]] * 2
        if {dtype} not in ({tensor.dtype for tensor in graph.outputs}, {graph.dtype}):
            return None
    instruction = GPU_INSTRUCTIONS.get(dtype := exact_dtype(graph, factors[0]))
    is_matched = instruction and can_accumulate(graph, stage, instruction)
    return dtype if is_matched and exact_dtype(graph, factors[1]) == dtype else None


def has_matrix_product(graph: Graph) -> bool:
    """Tells whether some schedule of the graph could run one of its sums of floats on tensor cores."""
    for stage in graph.stages:
        if matrix_dtype(graph, stage) not in (None, "int8"):
            first, second = (set(read.variables()) for read in stage.reads)
            if first - second and second - first:  # the rows and the columns of the result
                return True
    return False


def matrix_depth(graph: Graph, stage: FlatStage, schedule: StageSchedule, target: GpuTarget) -> int:
    """Checks a stage's matrix loops, and gives the length of their reduction; 0 if it has none."""
    name, loops = stage.name, schedule.loops
    axes = [loop.axis for loop in loops if loop.kind is LoopKind.MATRIX]
    if not axes:
        return 0
    if not target.has_tensor_cores:
        raise ScheduleError(f"{name}: matrix loops need compute capability 8.0, unlike {target}")
    dtype = matrix_dtype(graph, stage)
    if dtype is None:
        raise ScheduleError(
            f"{name}: matrix loops need a sum of products of two reads that are both float16, "
            f"bfloat16 or int8, or of float32 ones with numerics.tf32"
        )
    uses = sorted([axis in read.variables() for axis in axes] for read in stage.reads)
    reduces = [axis not in (own.name for own in stage.axes) for axis in axes]
    if uses != [[False, True, True], [True, False, True]] or reduces != [False, False, True]:
        raise ScheduleError(
            f"{name}: the three matrix loops are an axis of one factor alone, one of the other "
            f"alone, and a reduced one"
        )
    # The row operand may instead be handed over in registers, and the scores of a softmax must be.
    unpacked = [
        read for n, read in enumerate(stage.reads) if all(p.read != n for p in schedule.packs)
    ]
    if any(loop.kind is LoopKind.THREAD for loop in loops) or any(
        axes[0] not in read.variables() or dtype == "int8" for read in unpacked
    ):
        raise ScheduleError(f"{name}: with matrix loops, pack both reads and use no thread loops")
    if stage.reducer in SOFTMAX_REDUCERS and unpacked != stage.reads[:1]:
        raise ScheduleError(
            f"{name}: with matrix loops, the scores of a softmax are the rows, and are not packed"
        )
    for axis, size in zip(axes, (MATRIX_ROWS, MATRIX_COLUMNS, MATRIX_DEPTHS[dtype]), strict=True):
        steps = [loop.step for loop in loops[:-3] if loop.axis == axis]
        fits = steps[-1] == size if steps else stage.extents[axis] <= size
        if not fits:
            raise ScheduleError(
                f"{name}: the loop around the matrix loop on {axis} needs step {size}"
            )
    return MATRIX_DEPTHS[dtype]


def is_loadable(matrix: Matrix, read: Read, panel: Buffer) -> bool:
    """Tells whether `ldmatrix` can load fragments from a panel.

    It takes aligned 16-byte pieces of rows, and can transpose only 16-bit elements.
    """
    row = panel.levels[-1]
    axes = (matrix.inner, matrix.row, matrix.column) if panel.dtype in HALVES else (matrix.inner,)
    is_aligned = row.tiles * DTYPE_BYTES[panel.dtype] % ACCESS_BYTES == 0
    return is_aligned and read.indices[row.dimension].variable in axes


def check_fragments(nest: Nest, tile: Tile, buffers: Mapping[str, Buffer]) -> None:
    """Raises ScheduleError unless fragments can be loaded from each panel of matrix loops."""
    for read in nest.formula.reads if tile.matrix else ():
        assert tile.matrix
        panel = buffers[read.tensor]
        if panel.dtype != "float32" and not is_loadable(tile.matrix, read, panel):
            kind = (
                "an int8 panel lies along the reduced"
                if panel.dtype == "int8"
                else ("a half-precision panel lies along a")
            )
            raise ScheduleError(
                f"{nest.name}: {kind} matrix loop's axis, with a pad that is a multiple of "
                f"{ACCESS_BYTES // DTYPE_BYTES[panel.dtype]}"
            )
