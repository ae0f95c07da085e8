"""What a stage's instruction takes on a CPU, which has either the instruction or its twin."""

from tensor_ir.graph import FlatStage
from tensor_ir.targets.cpu import Target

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
