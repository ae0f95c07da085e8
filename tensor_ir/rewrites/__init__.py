"""Graph rewrites, applied before planning.

A schedule lists by name the rewrites that its stage and axis ids assume. So a released rewrite
keeps its behaviour for good, and a better one gets a new name.
"""

from collections.abc import Callable, Iterable
from functools import partial

from tensor_ir.errors import ScheduleError
from tensor_ir.fields import choice
from tensor_ir.graph import Graph
from tensor_ir.rewrites.flatten_pixels import flatten_pixels
from tensor_ir.rewrites.merge_axes import merge_axes
from tensor_ir.rewrites.online_softmax import online_softmax
from tensor_ir.rewrites.pad_stages import pad_stages
from tensor_ir.rewrites.reciprocals import has_shared_divisions, reciprocals
from tensor_ir.rewrites.share_stages import share_stages
from tensor_ir.rewrites.split_axes import split_axes
from tensor_ir.rewrites.split_reductions import split_for_blocks, split_reductions
from tensor_ir.rewrites.toom_cook import SIZES
from tensor_ir.rewrites.winograd import winograd

_Rewrite = Callable[[Graph], Graph]
_ALWAYS: tuple[_Rewrite, ...] = (reciprocals, share_stages, pad_stages, split_axes, merge_axes)
REWRITES: dict[str, _Rewrite] = {
    rewrite.__name__: rewrite
    for rewrite in (*_ALWAYS, split_reductions, online_softmax, flatten_pixels)
}
_SPLITS = {f"split_in_{n}": partial(split_for_blocks, parts=n) for n in (4, 16, 64, 512)}
_SMALL_BLOCKS = {f"online_softmax_{n}": partial(online_softmax, largest_block=n) for n in (64, 128)}
WINOGRAD = {f"winograd_{size}": partial(winograd, size=size) for size in SIZES}
REWRITES |= {**_SPLITS, **_SMALL_BLOCKS, **WINOGRAD}

# These may or may not pay.
CPU_SEARCHED = ("split_reductions", "online_softmax", "flatten_pixels", *WINOGRAD)
GPU_SEARCHED = (*_SPLITS, *_SMALL_BLOCKS)


def apply_rewrites(graph: Graph, names: Iterable[str]) -> Graph:
    for name in names:
        graph = REWRITES[choice("rewrite", name, REWRITES, ScheduleError)](graph)
    return graph


def rewrite_choices(graph: Graph, searched: Iterable[str] = CPU_SEARCHED) -> list[tuple[str, ...]]:
    """The lists of rewrites worth searching over. The first has only those that always pay."""
    usual: tuple[str, ...] = ()
    for rewrite in _ALWAYS:
        rewritten = rewrite(graph)
        is_listed = rewrite is reciprocals and has_shared_divisions(graph)
        if is_listed or rewritten.stages != graph.stages:
            usual, graph = (*usual, rewrite.__name__), rewritten
    return [usual] + [(*usual, n) for n in searched if REWRITES[n](graph).stages != graph.stages]
