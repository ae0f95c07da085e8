"""The table of instructions.

A CPU's instruction takes *words*: 32-bit lanes, each of which holds 2 or 4 neighbours along the
reduction. Lowering has a portable twin of each, so any CPU can run a schedule that uses any of them.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tilewright_runtime.tensors import DTYPE_BYTES

WORD_BYTES = 4
NIBBLE_BITS = 4
NIBBLES_PER_WORD = 8


class Instruction(NamedTuple):
    """An instruction adds the products of `depth` pairs of factors to each of its accumulators."""

    name: str
    operands: tuple[str, str]  # the dtypes of its factors
    accumulator: str
    depth: int
    # For each width of a vector in bytes, the sets of features of which a CPU needs one.
    features: Mapping[int, tuple[set[str], ...]]
    rows: int = 1  # of the results that one use computes; a CPU's columns are its lanes
    columns: int = 1
    cost: float = 1  # in float32 multiply-adds of as many lanes
    twin_cost: float = 1  # likewise
    spare_registers: int = 0  # that it needs besides those of its operands
    rounds_otherwise: bool = False  # it flushes subnormals, so it needs `numerics.rewrites`
    largest_pair: int | None = None  # it saturates past this sum of two products

    @property
    def per_word(self) -> int:
        """The number of factors that one word holds."""
        return WORD_BYTES // DTYPE_BYTES[self.operands[0]]

    def is_native(self, features: Collection[str], vector_bytes: int) -> bool:
        """Says whether a CPU with these features has the instruction for vectors of this width."""
        return any(needed.issubset(features) for needed in self.features.get(vector_bytes, ()))


_BYTES, _SIGNED_BYTES, _BFLOAT16 = ("uint8", "int8"), ("int8", "int8"), ("bfloat16", "bfloat16")
_VNNI = ({"avxvnni"}, {"avx512vnni", "avx512vl"})
_BF16 = ({"avx512bf16", "avx512vl"},)

CPU_INSTRUCTIONS = {
    instruction.name: instruction
    for instruction in (
        Instruction(
            "vpdpbusd", _BYTES, "int32", 4, {16: _VNNI, 32: _VNNI, 64: ({"avx512vnni"},)},
            twin_cost=3.5,
        ),
        Instruction(
            "vpmaddwd", ("int16", "int16"), "int32", 2,
            {16: ({"sse2"},), 32: ({"avx2"},), 64: ({"avx512bw"},)}, cost=1.2, twin_cost=3, spare_registers=1,
        ),
        # It is followed by a `vpmaddwd` with ones, which adds up its pairs.
        Instruction(
            "vpmaddubsw", _BYTES, "int32", 4, {16: ({"sse4.2"},), 32: ({"avx2"},), 64: ({"avx512bw"},)},
            cost=2, twin_cost=6, spare_registers=2, largest_pair=2**15 - 1,
        ),
        Instruction(
            "vdpbf16ps", _BFLOAT16, "float32", 2, {16: _BF16, 32: _BF16, 64: ({"avx512bf16"},)},
            twin_cost=2.25, rounds_otherwise=True,
        ),
        Instruction("sdot", _SIGNED_BYTES, "int32", 4, {16: ({"dotprod"},)}, twin_cost=6),
        Instruction(
            "smmla", _SIGNED_BYTES, "int32", 8, {16: ({"i8mm"},)}, rows=2, columns=2, twin_cost=12
        ),
        Instruction(
            "bfdot", _BFLOAT16, "float32", 2, {16: ({"bf16"},)}, twin_cost=2.25, rounds_otherwise=True
        ),
    )
}  # fmt: skip

# The forms of `mma.sync`, by the dtype of their factors. It takes float32 as TF32.
GPU_INSTRUCTIONS = {
    dtype: Instruction(f"mma.{dtype}", (dtype, dtype), accumulator, depth, {}, rows=16, columns=8)
    for dtype, accumulator, depth in (
        ("float16", "float32", 16),
        ("bfloat16", "float32", 16),
        ("float32", "float32", 8),
        ("int8", "int32", 32),
    )
}
