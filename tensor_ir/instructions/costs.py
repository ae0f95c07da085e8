"""What a stage's instruction takes on a CPU, which has either the instruction or its twin."""

import math

from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.targets.cpu import Target
from tilewright_runtime.tensors import DTYPE_BYTES

_TWIN_REGISTERS = 5  # it holds each operand as two vectors, and needs a mask


def is_native(stage: FlatStage, target: Target) -> bool:
    return stage.instruction is not None and stage.instruction.name in target.instructions


def update_cost(stage: FlatStage, target: Target) -> float:
    """Gives the time of one update of an accumulator, in float32 multiply-adds."""
    if (instruction := stage.instruction) is None:
        return 1
    return instruction.cost if is_native(stage, target) else instruction.twin_cost


def spare_registers(stage: FlatStage, target: Target) -> int:
    """Counts the registers that an update needs besides its operands, for products and constants."""
    if (instruction := stage.instruction) is None:
        return bool(stage.fields)
    own = instruction.spare_registers if is_native(stage, target) else _TWIN_REGISTERS
    return own + bool(stage.fields)


def described(stage: FlatStage, target: Target) -> str:
    """Names a stage's instruction, and says so if the target has to do without it."""
    assert stage.instruction
    name = stage.instruction.name
    return name if is_native(stage, target) else f"{name}'s portable twin"


def peak_gain(graph: Graph, target: Target) -> float:
    """Gives the graph's peak rate of operations as a multiple of the floats', by the table's figures."""
    narrowing = DTYPE_BYTES[graph.dtype] / DTYPE_BYTES[graph.lane_dtype]
    running = (stage for stage in graph.stages if stage.name not in graph.constants)
    # An update that costs less than two multiply-adds may hide its addition beside the multiplication.
    slower = sum(
        2 * stage.points * (math.floor(update_cost(stage, target)) - 1) for stage in running
    )
    return narrowing * graph.flops / (graph.lane_operations + slower) if graph.flops else 1
