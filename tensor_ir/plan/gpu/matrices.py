"""The rules for tensor cores: which sums may use them, and what that asks of loops and panels."""

from collections.abc import Mapping

from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Call, Read
from tensor_ir.graph import FlatStage, Graph
from tensor_ir.plan.fusion import can_inline, inlined_into
from tensor_ir.plan.gpu.packs import exact_dtype
from tensor_ir.plan.gpu.tile import MATRIX_COLUMNS, MATRIX_DEPTHS, MATRIX_ROWS, Tile
from tensor_ir.plan.nest import Buffer, Nest
from tensor_ir.plan.packs import copy_formula
from tensor_ir.schedule import LoopKind, StageSchedule
from tensor_ir.targets.gpu import GpuTarget

_FRAGMENT_ROW = 8  # half-precision elements that ldmatrix takes from one address


def matrix_dtype(graph: Graph, stage: FlatStage, inlined: frozenset[str]) -> str | None:
    """Gives the dtype in which tensor cores may take both factors; None if they cannot run the stage."""
    match stage.body:
        case Call("mul", (Read(), Read())) if stage.reducer == "sum" and len(stage.reads) == 2:
            pass
        case _:
            return None
    reduced = {axis.name for axis in stage.reduced}
    if graph.dtypes[stage.name] != "float32" or graph.dtype != "float32":
        return None
    if not all(reduced <= set(read.variables()) for read in stage.reads):
        return None
    reaching = inlined_into(graph, stage.name, inlined)
    first, second = (
        exact_dtype(graph, copy_formula(graph, stage.name, n, reaching)) for n in (0, 1)
    )
    return first if first == second and (first != "float32" or graph.may_use_tf32) else None


def has_matrix_product(graph: Graph) -> bool:
    """Tells whether some schedule of the graph could run one of its sums on tensor cores."""
    inlinable = frozenset(stage.name for stage in graph.stages if can_inline(graph, stage))
    for stage in graph.stages:
        if any(matrix_dtype(graph, stage, inlined) for inlined in (frozenset(), inlinable)):
            first, second = (set(read.variables()) for read in stage.reads)
            if first - second and second - first:  # the rows and the columns of the result
                return True
    return False


def matrix_depth(
    graph: Graph, stage: FlatStage, schedule: StageSchedule, inlined: frozenset[str], target: GpuTarget
) -> int:  # fmt: skip
    """Checks a stage's matrix loops, and gives the length of their reduction; 0 if it has none."""
    name, loops = stage.name, schedule.loops
    axes = [loop.axis for loop in loops if loop.kind is LoopKind.MATRIX]
    if not axes:
        return 0
    if not target.has_tensor_cores:
        raise ScheduleError(f"{name}: matrix loops need compute capability 8.0, unlike {target}")
    dtype = matrix_dtype(graph, stage, inlined)
    if dtype is None:
        raise ScheduleError(
            f"{name}: matrix loops need a sum of products of two float16 or two bfloat16 reads, "
            f"or of float32 ones with numerics.tf32"
        )
    uses = sorted([axis in read.variables() for axis in axes] for read in stage.reads)
    reduces = [axis not in (own.name for own in stage.axes) for axis in axes]
    if uses != [[False, True, True], [True, False, True]] or reduces != [False, False, True]:
        raise ScheduleError(
            f"{name}: the three matrix loops are an axis of one factor alone, one of the other "
            f"alone, and a reduced one"
        )
    if any(loop.kind is LoopKind.THREAD for loop in loops) or len(schedule.packs) != 2:
        raise ScheduleError(f"{name}: with matrix loops, pack both reads and use no thread loops")
    for axis, size in zip(axes, (MATRIX_ROWS, MATRIX_COLUMNS, MATRIX_DEPTHS[dtype]), strict=True):
        steps = [loop.step for loop in loops[:-3] if loop.axis == axis]
        fits = steps[-1] == size if steps else stage.extents[axis] <= size
        if not fits:
            raise ScheduleError(
                f"{name}: the loop around the matrix loop on {axis} needs step {size}"
            )
    return MATRIX_DEPTHS[dtype]


def check_fragments(nest: Nest, tile: Tile, buffers: Mapping[str, Buffer]) -> None:
    """Raises ScheduleError unless `ldmatrix` can load from each half-precision panel of matrix loops."""
    matrix = tile.matrix
    if matrix is None:
        return
    for read in nest.formula.reads:
        panel = buffers[read.tensor]
        row = panel.levels[-1]
        along = read.indices[row.dimension].variable
        is_loadable = (
            along in (matrix.row, matrix.column, matrix.inner) and not row.tiles % _FRAGMENT_ROW
        )
        if panel.dtype != "float32" and not is_loadable:
            raise ScheduleError(
                f"{nest.name}: a half-precision panel lies along a matrix loop's axis, with a pad "
                f"that is a multiple of {_FRAGMENT_ROW}"
            )
