"""Says whether an instruction can compute a stage, from its structure and its values alone."""

from collections.abc import Sequence

from tensor_ir.expression import Call, Expr
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.instructions.table import Instruction
from tensor_ir.instructions.values import Span, exact_dtype, span_of
from tilewright_runtime.tensors import INTEGERS


def factors_of(stage: FlatStage) -> tuple[Expr, ...]:
    """Gives the two factors of a stage that sums products, and nothing for any other stage."""
    match stage.body:
        case Call("mul", factors) if stage.reducer == "sum" and not stage.inner_axes:
            return factors
    return ()


def can_accumulate(graph: Graph, stage: FlatStage, instruction: Instruction) -> bool:
    """Says whether an instruction sums in the stage's dtype, and rounds as the workload allows."""
    is_allowed = graph.may_round or not instruction.rounds_otherwise
    if "float32" in instruction.operands:
        is_allowed = graph.may_use_tf32
    return is_allowed and graph.dtypes[stage.name] == instruction.accumulator


def holds(graph: Graph, dtype: str, factor: Expr) -> bool:
    """Says whether every value of a factor is one of `dtype`."""
    if dtype in INTEGERS:
        return span_of(graph, factor).is_within(Span.of_dtype(dtype))
    return exact_dtype(graph, factor) == dtype


def takes(graph: Graph, instruction: Instruction, factors: Sequence[Expr]) -> bool:
    """Says whether an instruction multiplies these factors, in this order, with no loss for any input."""
    if not all(holds(graph, *pair) for pair in zip(instruction.operands, factors, strict=True)):
        return False
    if instruction.largest_pair is None:
        return True
    first, second = (span_of(graph, factor).magnitude for factor in factors)
    return 2 * first * second <= instruction.largest_pair
