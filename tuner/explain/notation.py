"""The key to a printed loop nest."""

import re

# For each notation: a pattern that finds it at the start of a line or in a comment, and its meaning.
_KEY = {
    "once, in bind": (r"^once, in bind:", "Work on constants, which no call repeats."),
    "for i over N by S": (r"^ *for \S+ over", "A loop that covers N elements of i in steps of S."),
    "parallel(T)": (r"^ *parallel\(", "A loop whose steps are shared among up to T threads."),
    "block": (r"^ *block \S+ over", "A loop whose steps are the GPU's thread blocks."),
    "warp": (r"^ *warp \S+ over", "A loop whose steps are the warps of a block."),
    "thread": (r"^ *thread \S+ over", "A loop whose steps are the threads of a warp or a block."),
    "matrix": (r"^ *matrix \S+ over", "The three loops that one tensor-core instruction does."),
    "unroll": (r"^ *unroll \S+ over", "No loop in the machine code: the body is repeated."),
    "vector": (r"^ *vector \S+ over", "No loop either: one instruction handles all these lanes."),
    "acc": (
        r"^ *acc = ",
        "A reduction's running results. They stay in registers inside its loops.",
    ),
    "continuing": (r", continuing ", "The reduction takes several passes; each resumes the last."),
    "buffer B[i:N]": (r"^ *buffer ", "Scratch of that shape, filled anew at this place."),
    "pack": (r" = pack ", "A copy whose elements lie in the order in which the loops read them."),
    "Y.sum0": (r"\w\.[a-z]+\d*[.\[]", "A name with a dot is a step on the way to that tensor."),
    "d0, d1": (
        r"[\[,]d\d+\b",
        "The dimensions of a copy, counted as in the tensor that it copies.",
    ),
    "<N steps on ...>": (r"<\d+ steps on", "A formula that is too long to show."),
    "at most": (r" over at most ", "The loop ends early at a run-time size or at a mask."),
    "at the edge": (r"at the edge$", "The last tile is smaller, since the step does not divide."),
    "swizzled": (r"swizzled", "Rows are shuffled over the banks of shared memory."),
    "rolling buffer": (r"rolling buffer", "Rows that the next step needs again are kept."),
    "streaming stores": (r"streaming stores", "The result is written past the caches."),
    "prefetch": (r"prefetch \d+ bytes", "Memory is asked for before it is read."),
    "range": (r" in range\(", "A loop whose steps run in turn."),
    "prange": (r" in prange\(", "A loop whose steps are shared among the threads."),
    "# s0": (r"# s\d+", "The number of a statement of your function, counted from the top."),
    "jammed": (r"and jammed", "So many steps of this loop run together in its innermost loops."),
    "product_kernel()": (r"product_kernel\(\)", "A tile that a tuned matrix product computes."),
}


def key_to(loop_nest: str) -> dict[str, str]:
    """Gives the meaning of each notation that this loop nest uses."""
    return {
        notation: meaning
        for notation, (pattern, meaning) in _KEY.items()
        if re.search(pattern, loop_nest, re.MULTILINE)
    }
