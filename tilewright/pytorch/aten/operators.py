"""The table of ATen's operators, each with the function that adds its nodes to a network.

Each function gives the operator's first output, or a list of all. Activations come from the table in
`tensor_ir.ops.activations`.
"""

import operator
from collections.abc import Callable
from functools import partial

from model_graph.nodes import Value
from tensor_ir.ops import formulas
from tensor_ir.ops.activations import ACTIVATIONS
from tensor_ir.ops.formulas import Formula, function, less, maximum, minimum, select
from tensor_ir.ops.integers import at_most, differs, equal
from tilewright.pytorch.aten import elementwise, encoders, layers, moves
from tilewright.pytorch.aten.calls import Call

_OF_FLOATS: dict[str, Formula] = {
    **{name: function(name) for name in ("exp", "log", "sqrt", "rsqrt", "erf", "floor", "sin", "cos")},
    "ceil": formulas.ceil, "reciprocal": formulas.reciprocal,
}  # fmt: skip
_ARITHMETIC: dict[str, Formula] = {
    "mul": operator.mul, "div": operator.truediv, "neg": operator.neg, "abs": abs,
}  # fmt: skip
_ADDITIONS: dict[str, Formula] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, y: y - x,
}
_LOGIC: dict[str, Formula] = {"and": minimum, "or": maximum, "not": lambda x: 1 - x}
_COMPARISONS: dict[str, Formula] = {
    "eq": equal, "ne": differs, "lt": less, "le": at_most,
    "gt": lambda a, b: less(b, a), "ge": lambda a, b: at_most(b, a),
}  # fmt: skip
_REDUCERS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min", "max": "max", "min": "min"}
_RESHAPES = ("view", "_unsafe_view", "clone", "squeeze", "unsqueeze", "alias", "detach")
_ATTENTIONS = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit_no_training", "cudnn_batch_norm")

OPERATORS: dict[str, Callable[[Call], Value | list[Value]]] = {
    **{e.aten: partial(elementwise.activation, e) for e in ACTIVATIONS.values() if e.aten},
    **{name: partial(elementwise.of_floats, formula) for name, formula in _OF_FLOATS.items()},
    **{name: partial(elementwise.arithmetic, formula) for name, formula in _ARITHMETIC.items()},
    **{name: partial(elementwise.addition, formula) for name, formula in _ADDITIONS.items()},
    **{f"bitwise_{name}": partial(elementwise.logic, formula) for name, formula in _LOGIC.items()},
    **{f"logical_{name}": partial(elementwise.logic, formula) for name, formula in _LOGIC.items()},
    **{name: partial(elementwise.comparison, formula) for name, formula in _COMPARISONS.items()},
    "maximum": partial(elementwise.exact, maximum, ("other",)),
    "minimum": partial(elementwise.exact, minimum, ("other",)),
    "where": partial(elementwise.exact, select, ("self", "other")),
    "masked_fill": partial(
        elementwise.exact, lambda x, mask, value: select(mask, value, x), ("mask", "value")
    ),
    "gelu": elementwise.gelu,
    "elu": elementwise.elu,
    "glu": elementwise.glu,
    "_prelu_kernel": lambda c: c.net.map(ACTIVATIONS["leaky_relu"].formula, c.x, c.given["weight"]),
    "pow": elementwise.power,
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), partial(elementwise.clamp, "min", "max")),
    "hardtanh": partial(elementwise.clamp, "min_val", "max_val"),
    "_to_copy": elementwise.cast,
    **{name: partial(layers.reduction, reducer) for name, reducer in _REDUCERS.items()},
    **{name: partial(layers.place_of_extreme, name) for name in ("argmax", "argmin")},
    **{f"_scaled_dot_product_{name}": layers.attention for name in _ATTENTIONS},
    **dict.fromkeys(_BATCH_NORMS, layers.batch_norm),
    "any": partial(layers.truth_of, "max"),
    "all": partial(layers.truth_of, "min"),
    "linalg_vector_norm": layers.vector_norm,
    "var": layers.variance,
    "std": lambda c: c.net.map(formulas.sqrt, layers.variance(c)),
    "cumsum": layers.prefix_sum,
    "mm": lambda c: layers.linear(c.x, c.given["mat2"], None, c),
    "mv": layers.matrix_by_vector,
    "addmm": partial(layers.add_product, "mat1", "mat2"),
    "baddbmm": partial(layers.add_product, "batch1", "batch2"),
    "bmm": lambda c: c.net.matmul(c.x, c.given["mat2"]),
    "convolution": layers.convolution,
    "max_pool2d_with_indices": partial(layers.pool, "max", 2),
    "max_pool3d_with_indices": partial(layers.pool, "max", 3),
    "avg_pool2d": partial(layers.pool, "mean", 2),
    "avg_pool3d": partial(layers.pool, "mean", 3),
    "_adaptive_avg_pool2d": layers.adaptive_mean,
    "native_layer_norm": layers.layer_norm,
    "_transformer_encoder_layer_fwd": encoders.encoder_layer,
    "native_group_norm": layers.group_norm,
    "_softmax": lambda c: c.net.softmax(c.x, [c.given["dim"]]),
    "_safe_softmax": layers.safe_softmax,
    "_log_softmax": lambda c: c.net.softmax(c.x, [c.given["dim"]], is_logarithm=True),
    **dict.fromkeys(_RESHAPES, moves.reshape),
    **dict.fromkeys(("t", "transpose"), moves.swap),
    **dict.fromkeys(("split", "unsafe_split", "split_with_sizes"), moves.split),
    **{f"reflection_pad{n}d": partial(moves.pad_with_copies, "reflect") for n in (1, 2)},
    **{f"replication_pad{n}d": partial(moves.pad_with_copies, "edge") for n in (1, 2)},
    **{f"upsample_nearest{n}d": moves.resize_nearest for n in (1, 2)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d"), moves.resize_linear),
    "permute": lambda c: c.net.transpose(c.x, c.given["dims"]),
    "expand": moves.expand,
    "repeat": moves.tile,
    "slice": moves.strided_slice,
    "select": moves.select,
    "unbind": moves.unbind,
    "cat": moves.concatenate,
    "stack": moves.stack,
    "flip": moves.flip,
    "roll": moves.roll,
    "pixel_shuffle": moves.pixel_shuffle,
    "pixel_unshuffle": moves.pixel_unshuffle,
    "channel_shuffle": moves.channel_shuffle,
    "tril": lambda c: c.net.triangle(c.x, c.given["diagonal"], is_upper=False),
    "triu": lambda c: c.net.triangle(c.x, c.given["diagonal"], is_upper=True),
    "constant_pad_nd": moves.pad,
    "embedding": partial(moves.rows, "indices"),
    "index_select": partial(moves.rows, "index"),
    "gather": moves.gather,
    "index": moves.index,
    "arange": moves.count_up,
    **dict.fromkeys(("full", "scalar_tensor"), partial(moves.filled, None)),
    "ones": partial(moves.filled, 1),
    "zeros": partial(moves.filled, 0),
}

# PyTorch converts every tensor argument to the result's dtype first, except for these.
UNPROMOTED_OPERATORS = frozenset({*_COMPARISONS, "_to_copy", "argmax", "argmin"})
# Under autocast these get 16-bit floats with float32 parameters, and round only their result.
NORMS = frozenset({*_BATCH_NORMS, "native_layer_norm", "native_group_norm"})
UNPROMOTED_ARGUMENTS = frozenset({"mask", "condition", "attn_mask", "index", "indices"})
# These raise an error for some values of their indices.
GATHERS = frozenset({"embedding", "index_select", "gather", "index"})
# These take only a shape and a dtype from their operand. The number that they fill in is given here,
# or else is their argument `fill_value`.
FILLS = {
    "zeros_like": 0,
    "ones_like": 1,
    "full_like": None,
    "new_zeros": 0,
    "new_ones": 1,
    "new_full": None,
}
