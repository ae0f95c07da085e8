"""Holds round figures for a modern core. They only have to rank plans; XGBoost corrects the rest."""

from tensor_ir.targets.cpu import Target

CYCLES_PER_S = 3e9
FMA_LATENCY = 4  # cycles
INSTRUCTIONS_PER_CYCLE = 4
BYTES_PER_CYCLE = (28.0, 14.0, 6.0)  # into L1, L2 and L3, for one core
CORES_TO_FILL_MEMORY = 8  # more get no more bandwidth from memory
CALL_CYCLES = 600  # of any call of a kernel
FORK_CYCLES = 4500  # to start and join the threads of a parallel loop
CLAIM_CYCLES = 30  # for a thread to claim its next tasks
LOOP_ENTRY_CYCLES = 2
MISPREDICTION_CYCLES = 12

# What each function costs, in simple vector operations. Those that are not listed take one.
FUNCTION_COSTS = {
    "div": 10, "sqrt": 12, "rsqrt": 22, "exp": 15, "log": 36, "tanh": 28, "erf": 30,
    "sigmoid": 27, "sin": 28, "cos": 28, "maximum": 3, "minimum": 3,
    "int8": 8, "int16": 8, "uint8": 8, "uint16": 8, "bool": 2, "bfloat16": 6, "position": 5,
    "halved": 0, "signed": 0, "unsigned": 0,  # these mostly cancel, or become part of a load
    "signed_nibble": 0.5, "nibble": 0.5, "nibbles": 0.5,  # shifts and masks leave the multipliers free
}  # fmt: skip

_HALF_WIDTH_CORES = ("znver1", "znver4")  # these run their widest vectors as two halves


def cycles_per_vector(target: Target, vector_bytes: int) -> float:
    """Gives the cycles of one operation or one load, on a core that starts two of each in a cycle."""
    halved = target.cpu in _HALF_WIDTH_CORES and vector_bytes == target.vector_bytes
    return 1.0 if halved else 0.5
