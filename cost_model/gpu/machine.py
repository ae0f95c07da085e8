"""Holds round figures for one multiprocessor. They only have to rank plans; XGBoost corrects the rest."""

from tensor_ir.targets.gpu import GpuTarget

SCHEDULERS = 4  # each issues one warp's instruction in a cycle
SECTOR_BYTES, LINE_BYTES = 32, 128  # global memory moves in sectors, and L1 looks up lines
BANKS, BANK_BYTES = 32, 4  # each bank of shared memory serves one word in a cycle
REGISTER_BYTES = 4
LANE_BYTES_PER_CYCLE = 8  # an access that is wider for each thread takes more than one cycle
BURST_BYTES = 256  # memory is fastest in runs of at least this
L1_SHARE_BYTES = 32 * 1024  # that a block may expect to keep
L2_BYTES_PER_CYCLE = 24
MEMORY_EFFICIENCY = 0.9  # of the nominal bandwidth
GLOBAL_LATENCY, SHARED_LATENCY = 600, 30  # cycles
BARRIER_CYCLES = 40
BLOCK_CYCLES = 250  # the latency of a block that does nothing
CYCLES_BETWEEN_INSTRUCTIONS = 1.6  # of one warp that has the multiprocessor to itself
CYCLES_BETWEEN_BLOCKS = 140
LAUNCH_S = 1.5e-6

# What each function costs, in simple instructions. Those that are not listed take one.
FUNCTION_COSTS = {
    "div": 9, "sqrt": 8, "rsqrt": 4, "exp": 8, "log": 20, "tanh": 18, "erf": 24, "sigmoid": 18,
    "sin": 24, "cos": 24, "int8": 8, "bfloat16": 6, "neg": 0, "abs": 0,
}  # fmt: skip

# These are multiply-adds in a cycle, by compute capability, and then for any other capability.
_FLOAT64_LANES, _OTHER_FLOAT64_LANES = {80: 32, 90: 64, 100: 64}, 2
_MATRIX_FMAS, _OTHER_MATRIX_FMAS = {80: 1024, 90: 1280, 100: 1280}, 256  # mma.sync, float32 sums
_FMAS_PER_MATRIX_INSTRUCTION = 16 * 8 * 16  # in half precision


def arithmetic_lanes(target: GpuTarget, dtype: str) -> int:
    """Gives the multiply-adds that one multiprocessor does in a cycle without its tensor cores."""
    if dtype == "float64":
        return _FLOAT64_LANES.get(target.capability, _OTHER_FLOAT64_LANES)
    return 64 if target.capability <= 80 or dtype == "int32" else 128


def matrix_instructions_per_cycle(target: GpuTarget) -> float:
    """Gives the rate of one multiprocessor's tensor-core instructions, which is the same in each
    dtype.

    A TF32 instruction does half the work of a half-precision one in the same time.
    """
    return _MATRIX_FMAS.get(target.capability, _OTHER_MATRIX_FMAS) / _FMAS_PER_MATRIX_INSTRUCTION
