"""Says what each rewrite does, and what it does to a result's accuracy.

"Numerics" in docs/workloads.md has the bounds in full.
"""

from tensor_ir.instructions.table import CPU_INSTRUCTIONS
from tensor_ir.rewrites import Rewrite

_EXACT = "It changes no result."
_REORDERS = "It changes the order of a sum, so last bits may differ."
_RESCALES = "Sums are rescaled as the maximum grows, so last bits may differ."

# For each rewrite: what it does, with its parameters in braces, and its effect on accuracy.
_WORDS = {
    "reciprocals": (
        "Divisions by a constant, or by a softmax's total, become multiplications.",
        "A quotient may be off by one ULP.",
    ),
    "share_stages": ("Stages that are equal are computed once.", _EXACT),
    "pad_stages": ("Padding is a stage of its own, which may be copied or masked.", _EXACT),
    "split_axes": ("An axis that is divided into groups becomes two axes.", _EXACT),
    "merge_axes": ("Axes that always travel together are walked as one.", _EXACT),
    "split_reductions": ("A long reduction is cut into parts that threads share.", _REORDERS),
    "split_in": ("A long reduction is cut into {parts} parts that blocks share.", _REORDERS),
    "online_softmax": (
        "The softmax is taken up to {largest_block} scores at a time, so no whole row is held.",
        _RESCALES,
    ),
    "running_softmax": ("The softmax and its weighted sum run as one loop.", _RESCALES),
    "flatten_pixels": ("The image is walked as one line, so short rows fill vectors.", _EXACT),
    "winograd": (
        "Winograd's minimal filtering, on tiles of {size} inputs a side, needs fewer multiplications.",
        "In tests it adds an error of up to 16 ULP of the largest sum of absolute products, and an "
        'infinity or NaN spreads over its tile. "numerics": {"rewrites": false} forbids it.',
    ),
    "share_windows": ("What overlapping windows have in common is reduced once.", _REORDERS),
    "deinterleave": ("What a window reads at a stride is copied into planes first.", _EXACT),
    "factor_sums": (
        "A sum over several axes is taken a part at a time, in the order that multiplies least.",
        "Last bits may differ, and an infinity may become NaN or the reverse.",
    ),
    "mirror": (
        "Only the lower triangle of a symmetric result is computed, and then mirrored.",
        _EXACT,
    ),
    "hoist_operands": ("The computed factors of a product are stages of their own.", _EXACT),
    "integer_winograd": ("Winograd's minimal filtering runs in whole numbers.", _EXACT),
    "narrow_lanes": ("It computes in 16-bit lanes, which its values are proved to fit.", _EXACT),
    "parallel_scan": (
        "A recurrence is scanned in chunks of {chunk} steps, side by side.",
        "In floats last bits may differ, and an infinity may become NaN.",
    ),
    "transpose_operands": ("Operands are copied with their summed axis last.", _EXACT),
    "pack_nibbles": (
        "4-bit weights are read eight to a word.",
        "It adds an error of up to 16 ULP of the largest sum.",
    ),
    "nest_sums": ("A sum over blocks and the sums within them stay in registers.", _REORDERS),
    **{
        name: (
            "Factors are grouped into 32-bit words for a dot-product instruction.",
            "Subnormal factors and sums count as zero."
            if instruction.rounds_otherwise
            else "Sums of integers stay exact.",
        )
        for name, instruction in CPU_INSTRUCTIONS.items()
    },
}


def described(spelling: str) -> str:
    """Gives a rewrite's spelling, and then its two sentences."""
    rewrite = Rewrite.parse(spelling)
    effect, accuracy = _WORDS[rewrite.name]
    return f"{spelling}: {effect.format_map(rewrite.parameters)} {accuracy}"
