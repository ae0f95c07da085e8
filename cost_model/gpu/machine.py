"""Round figures for one multiprocessor. They only have to rank plans; XGBoost corrects the rest."""

from tensor_ir.targets.gpu import GpuTarget

SCHEDULERS = 4  # each issues one warp's instruction in a cycle
SECTOR_BYTES, LINE_BYTES, BANKS = 32, 128, 32
BURST_BYTES = 256  # memory is fastest in runs of at least this
L1_SHARE_BYTES = 32 * 1024  # that a block may expect to keep
L2_BYTES_PER_CYCLE = 24
MEMORY_EFFICIENCY = 0.9  # of the nominal bandwidth
GLOBAL_LATENCY, SHARED_LATENCY, BARRIER_CYCLES, BLOCK_CYCLES = 600, 30, 40, 250
CYCLES_BETWEEN_INSTRUCTIONS = 1.6  # of one warp that has the multiprocessor to itself
CYCLES_BETWEEN_BLOCKS = 140
LAUNCH_S = 1.5e-6

# In simple instructions; the others take one.
FUNCTION_COSTS = {
    "div": 9, "sqrt": 8, "rsqrt": 4, "exp": 8, "log": 20, "tanh": 18, "erf": 24, "sigmoid": 18,
    "sin": 24, "cos": 24, "int8": 8, "bfloat16": 6, "neg": 0, "abs": 0,
}  # fmt: skip

_FLOAT64_LANES = {80: 32, 90: 64, 100: 64}
_MATRIX_FMAS = {80: 1024, 90: 1280, 100: 1280}  # through mma.sync, with float32 sums


def arithmetic_lanes(target: GpuTarget, dtype: str) -> int:
    """Multiply-adds in a cycle."""
    if dtype == "float64":
        return _FLOAT64_LANES.get(target.capability, 2)
    return 64 if target.capability <= 80 or dtype == "int32" else 128


def matrix_instructions_per_cycle(target: GpuTarget) -> float:
    """A TF32 instruction does half the work of a half-precision one in the same time."""
    return _MATRIX_FMAS.get(target.capability, 256) / (16 * 8 * 16)
