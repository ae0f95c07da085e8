"""Winograd's minimal filtering for convolutions of bytes, which is exact.

A tile of 4 by 4 pixels gives 2 by 2 outputs with 16 products in place of 36. The transformed pixels and
filters fit 16 bits, so it suits a processor whose best instruction multiplies those.
"""

from collections.abc import Set
from dataclasses import replace

from tensor_ir.expression import DISPLACED, SHIFTED, Call, Expr, Read, reads
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.instructions.matching import factors_of, holds
from tensor_ir.instructions.values import Span, span_of
from tensor_ir.rewrites import integer_tiles
from tensor_ir.rewrites.winograd import Transforms, in_tiles
from tensor_ir.rewrites.words import has_call, is_constant, whole, window_stage

_TRANSFORMS = Transforms(
    integer_tiles.SIZE, integer_tiles.of_inputs, integer_tiles.of_filter,
    lambda _, products: integer_tiles.of_products(products),
)  # fmt: skip
_DTYPE = "int16"


def integer_winograd(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites each chosen integer convolution with constant weights and windows of 3."""
    changed = graph.with_replaced_stages(chosen, lambda stage: _rewritten(graph, stage))
    return graph if changed.stages == graph.stages else changed.with_stages(changed.stage)


def _rewritten(graph: Graph, stage: FlatStage) -> list[FlatStage] | None:
    """Gives the stages that replace a convolution, or None unless all that they hold is proved to fit."""
    if (
        graph.dtypes[stage.name] != "int32"
        or not factors_of(stage)
        or has_call(stage.body, DISPLACED)
    ):
        return None
    pixel, weight = sorted(factors_of(stage), key=lambda factor: is_constant(graph, factor))
    if is_constant(graph, pixel) or not (is_constant(graph, weight) and reads(weight)):
        return None
    image, read = _as_read(stage, pixel)
    extended = replace(graph, stages=(*image, *graph.stages))
    if not (stages := in_tiles(extended, stage, read, weight, _TRANSFORMS)):
        return None
    filter_, copy, tiles, products, blocks, result = stages
    doublings = len(stage.reduced) - len(products.reduced)  # one for each window
    stages = [
        *image, filter_, replace(copy, stored_as=_DTYPE), replace(tiles, stored_as=_DTYPE), products,
        blocks, replace(result, body=Call(SHIFTED, (result.body, whole(doublings)))),
    ]  # fmt: skip
    bounded = graph.with_replaced_stages({stage.name}, lambda _: stages)
    fits = all(holds(bounded, _DTYPE, each.body) for each in (filter_, copy, tiles))
    room = Span.of_dtype("int32").high / 2**doublings
    return stages if fits and span_of(graph, stage.write).magnitude <= room else None


def _as_read(stage: FlatStage, pixel: Expr) -> tuple[list[FlatStage], Read]:
    """Gives a factor as a plain read, with the stage that it needs if it is more than that."""
    if isinstance(pixel, Read) and not pixel.border:
        return [], pixel
    image, read = window_stage(stage, pixel, f"{stage.name}.pixels")
    return [image], read
