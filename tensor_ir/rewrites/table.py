"""The table of all rewrites: the function, the parameters and the use of each.

A new rewrite is a module beside this one and an entry in `DEFINITIONS`. The ids of a stored
schedule assume its rewrites, so a released rewrite keeps its behaviour for good, and a better one
gets a new name, or a new last parameter whose default is the old behaviour.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from tensor_ir.graph import Graph
from tensor_ir.instructions.table import CPU_INSTRUCTIONS
from tensor_ir.rewrites import toom_cook
from tensor_ir.rewrites.deinterleave import deinterleave
from tensor_ir.rewrites.dot_products import dot_products
from tensor_ir.rewrites.factor_sums import factor_sums
from tensor_ir.rewrites.flatten_pixels import flatten_pixels
from tensor_ir.rewrites.hoist_operands import hoist_operands
from tensor_ir.rewrites.integer_winograd import integer_winograd
from tensor_ir.rewrites.merge_axes import merge_axes
from tensor_ir.rewrites.mirror import mirror
from tensor_ir.rewrites.narrow_lanes import narrow_lanes
from tensor_ir.rewrites.nest_sums import nest_sums
from tensor_ir.rewrites.online_softmax import LARGEST_BLOCK, LEAST_BLOCK, online_softmax
from tensor_ir.rewrites.pack_nibbles import pack_nibbles
from tensor_ir.rewrites.pad_stages import pad_stages
from tensor_ir.rewrites.parallel_scan import parallel_scan
from tensor_ir.rewrites.reciprocals import has_shared_divisions, reciprocals
from tensor_ir.rewrites.running_softmax import running_softmax
from tensor_ir.rewrites.share_stages import share_stages
from tensor_ir.rewrites.share_windows import share_windows
from tensor_ir.rewrites.split_axes import split_axes
from tensor_ir.rewrites.split_reductions import split_for_blocks, split_reductions
from tensor_ir.rewrites.transpose_operands import transpose_operands
from tensor_ir.rewrites.winograd import winograd


class Parameter(NamedTuple):
    """A whole number that a rewrite takes. Without a default, every record must give it."""

    name: str
    values: range | tuple[int, ...]  # the legal ones
    default: int | None = None


class Phase(IntEnum):
    """A rewrite cannot follow one of a later phase, which makes stages that it would not understand."""

    ANY = 0
    WORDS = 1
    TILES = 2
    RUNNING_SOFTMAX = 3


@dataclass(frozen=True)
class Definition:
    """What a rewrite's name stands for, and when the tuner uses it.

    `function(graph, chosen, **parameters)` gives an equivalent graph, in which those of the stages
    named in `chosen` that suit the rewrite are rewritten. It must be right on any graph, since
    other rewrites may have come first.
    """

    function: Callable[..., Graph]
    parameters: tuple[Parameter, ...] = ()
    always_pays: bool = False  # so every tuned schedule lists it, if it changes the graph
    also_listed_if: Callable[[Graph], bool] | None = None  # even if it then changes nothing
    takes_sizes: bool = False  # if not, it leaves a graph with run-time sizes or updates alone
    phase: Phase = Phase.ANY
    # The parameters with which the search tries it, one mapping for each variant.
    searched_on_cpu: Sequence[Mapping[str, int]] = ()
    searched_on_gpu: Sequence[Mapping[str, int]] = ()


# The order matters: the tuner applies those that always pay, and tries the others, in this order.
DEFINITIONS: Mapping[str, Definition] = {
    "reciprocals": Definition(
        reciprocals, always_pays=True, takes_sizes=True, also_listed_if=has_shared_divisions
    ),
    "share_stages": Definition(share_stages, always_pays=True, takes_sizes=True),
    "pad_stages": Definition(pad_stages, always_pays=True, takes_sizes=True),
    "split_axes": Definition(split_axes, always_pays=True, takes_sizes=True),
    "merge_axes": Definition(merge_axes, always_pays=True, takes_sizes=True),
    "split_reductions": Definition(split_reductions, searched_on_cpu=[{}]),
    "split_in": Definition(
        split_for_blocks,
        (Parameter("parts", range(2, 4096 + 1)),),
        searched_on_gpu=[{"parts": parts} for parts in (4, 16, 64, 512)],
    ),
    "online_softmax": Definition(
        online_softmax,
        (Parameter("largest_block", range(LEAST_BLOCK, LARGEST_BLOCK + 1), LARGEST_BLOCK),),
        searched_on_cpu=[{}],
        # A GPU's blocks must fit in shared memory.
        searched_on_gpu=[{"largest_block": 64}, {"largest_block": 128}],
    ),
    "flatten_pixels": Definition(flatten_pixels, searched_on_cpu=[{}]),
    "winograd": Definition(
        winograd,
        (Parameter("size", toom_cook.SIZES),),
        searched_on_cpu=[{"size": size} for size in toom_cook.SIZES],
    ),
    "share_windows": Definition(share_windows, searched_on_cpu=[{}]),
    "deinterleave": Definition(deinterleave, searched_on_cpu=[{}]),
    "factor_sums": Definition(factor_sums),
    "mirror": Definition(mirror),
    "hoist_operands": Definition(hoist_operands),
    "integer_winograd": Definition(integer_winograd),
    "narrow_lanes": Definition(
        narrow_lanes, takes_sizes=True, searched_on_cpu=[{}], phase=Phase.TILES
    ),
    "parallel_scan": Definition(
        parallel_scan,
        (Parameter("chunk", range(4, 4096 + 1)),),
        searched_on_gpu=[{"chunk": chunk} for chunk in (8, 32, 128)],
    ),
    "transpose_operands": Definition(transpose_operands, searched_on_gpu=[{}]),
    "running_softmax": Definition(
        running_softmax, takes_sizes=True, searched_on_gpu=[{}], phase=Phase.RUNNING_SOFTMAX
    ),
    **{
        name: Definition(partial(dot_products, instruction), takes_sizes=True, phase=Phase.WORDS)
        for name, instruction in CPU_INSTRUCTIONS.items()
    },
    "pack_nibbles": Definition(pack_nibbles, takes_sizes=True, phase=Phase.WORDS),
    "nest_sums": Definition(nest_sums, takes_sizes=True, phase=Phase.TILES),
}
