"""Turns a sum over a sliding window into products over tiles: Winograd's minimal filtering.

    Y[f,y] = sum over c, r:3 of X[c,y+r] * W[f,c,r]   becomes, with tiles of 6,

    Y.filter[a,c,f] = value a of W[f,c,0..2]       Y.products[a,t,f] = sum over c of tiles * filter
    Y.image[y,c] = X[c,y]                          Y.blocks[t,i,f] = output i of products[0..5,t,f]
    Y.tiles[a,t,c] = value a of image[4t..4t+5,c]  Y[f,y] = Y.blocks[y//4,y%4,f]

Along two dimensions, 36 multiplications give 16 outputs in place of 144.
"""

from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import NamedTuple

from tensor_ir.expression import Axis, Call, Expr, IndexTest, Read, count_of, substitute, variables
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.rewrites import toom_cook
from tensor_ir.rewrites.phases import in_phases
from tensor_ir.rounding import ceil_div

_LEAST_CHANNELS = 8  # on either side; with fewer, the transforms cost more than they save
_LEAST_TAPS = 3  # of a window that is worth transforming
_MOST_SLIDES = 2  # dimensions that are transformed; the taps of any other count as channels

_Map = Callable[[Sequence[Expr]], list[Expr]]


class _Slide(NamedTuple):
    """A dimension that is read at `place + tap + offset`, and the axes that it is cut into."""

    dimension: int
    place: Axis
    tap: Axis
    offset: int
    point: Axis  # counts the transformed values of a tile
    tile: Axis  # counts the tiles
    output: Axis  # counts the results of a tile


class Transforms(NamedTuple):
    """The three linear maps for tiles of one size. The last is also given its count of outputs."""

    size: int
    of_inputs: _Map
    of_filter: _Map
    of_products: Callable[[int, Sequence[Expr]], list[Expr]]


def winograd(graph: Graph, chosen: Set[str], size: int) -> Graph:
    """Rewrites each chosen stage that is a convolution, on tiles of `size` inputs a side.

    The filter must be constant, so that its transform runs once, in bind.
    """
    if not graph.may_round:
        return graph
    return graph.with_replaced_stages(chosen, lambda stage: _rewritten(graph, stage, size))


def _rewritten(graph: Graph, stage: FlatStage, size: int) -> list[FlatStage] | None:
    """Gives the stages that replace a convolution, or None if it is none or cannot gain.

    A convolution is a sum of products of an image and constant weights.
    """
    body = stage.body
    if not (stage.reducer == "sum" and isinstance(body, Call) and body.function == "mul"):
        return None
    if list(body.arguments) != stage.reads or graph.dtypes[stage.name] != graph.dtype:
        return None
    image, weights = sorted(stage.reads, key=lambda read: read.tensor in graph.constants)
    if image.border or image.tensor in graph.constants or weights.tensor not in graph.constants:
        return None
    if not weights.border and (phased := in_phases(stage, image, weights, _LEAST_TAPS)):
        unstrided = graph.with_replaced_stages({stage.name}, lambda _: phased)
        if rest := _rewritten(unstrided, phased[-1], size):
            return [*phased[:-1], *rest]
    of_filter = partial(toom_cook.of_filter, size)
    transforms = Transforms(size, toom_cook.of_inputs, of_filter, toom_cook.of_products)
    return in_tiles(graph, stage, image, weights, transforms)


def in_tiles(
    graph: Graph, stage: FlatStage, image: Read, weights: Expr, transforms: Transforms
) -> list[FlatStage] | None:
    """Gives the filter, the image, its tiles, their products, the blocks of outputs and the result.

    The axes are sorted into `slides`, the reduced `channels`, the `filters` that the image lacks, and
    `others` such as a batch. It gives None if there are too few of those to gain.
    """
    slides = _slides(stage, image, weights, transforms.size)[-_MOST_SLIDES:]
    channels = tuple(axis for axis in stage.reduced if all(axis != s.tap for s in slides))
    filters = tuple(axis for axis in stage.axes if axis.name not in image.variables())
    if not slides or min(count_of(channels), count_of(filters)) < _LEAST_CHANNELS:
        return None
    others = tuple(a for a in stage.axes if a not in (*filters, *(s.place for s in slides)))
    points, tiles = tuple(s.point for s in slides), tuple(s.tile for s in slides)

    filter_axes = (a for a in (*others, *channels, *filters) if a.name in variables(weights))
    filter_maps = [(s.point, s.tap.extent, transforms.of_filter) for s in slides]
    filter_body = _transformed(
        filter_maps,
        lambda at: substitute(weights, {s.tap.name: n for s, n in zip(slides, at, strict=True)}),
    )
    filter_ = FlatStage(f"{stage.name}.filter", (*points, *filter_axes), filter_body)
    copy, tiled, tiled_read = _image_stages(graph, stage, image, slides, channels, transforms)
    product = Call("mul", (tiled_read, filter_.write))
    product_axes = (*points, *others, *tiles, *filters)
    products = FlatStage(f"{stage.name}.products", product_axes, product, "sum", channels)
    return [
        filter_,
        copy,
        tiled,
        products,
        *_output_stages(stage, products, slides, others, filters, transforms),
    ]


def _slides(stage: FlatStage, image: Read, weights: Expr, size: int) -> list[_Slide]:
    """Finds the dimensions along which a window slides by 1, and which need more than one tile."""
    uses = [name for index in image.indices for name in index.variables()]
    places = {a.name: a for a in stage.axes if a.name not in variables(weights)}
    taps = {a.name: a for a in stage.reduced if _LEAST_TAPS <= a.extent < size}
    slides = []
    for dimension, index in enumerate(image.indices):
        names = sorted(index.variables(), key=lambda name: name in taps)
        if [(uses.count(name), index.slope(name)) for name in names] != [(1, 1)] * 2:
            continue
        place, tap = places.get(names[0]), taps.get(names[1])
        if place and tap and place.extent > (count := size - tap.extent + 1):
            sizes = {"point": size, "tile": ceil_div(place.extent, count), "output": count}
            cut = (Axis(f"{place.name}.{part}", extent) for part, extent in sizes.items())
            slides.append(_Slide(dimension, place, tap, index.offset, *cut))
    return slides


def _image_stages(
    graph: Graph,
    stage: FlatStage,
    image: Read,
    slides: list[_Slide],
    channels: tuple[Axis, ...],
    transforms: Transforms,
) -> tuple[FlatStage, FlatStage, Read]:
    """Gives the `.image` and `.tiles` stages, and the read of the tiles that the products use.

    The first is a copy of the image, padded to whole tiles and with its channels last. The second
    holds those tiles transformed.
    """
    shape, longest = graph.shapes[image.tensor], max(channels, key=lambda axis: axis.extent)
    rest = [d for d in range(len(shape)) if all(d != slide.dimension for slide in slides)]
    last = [d for d in rest if longest.name in image.indices[d].variables()]
    first = [d for d in rest if d not in last]
    axes = {d: Axis(f"d{d}", extent) for d, extent in enumerate(shape)}
    source = [Index.of(axis.name) for axis in axes.values()]
    for s in slides:
        covered = s.tile.extent * s.output.extent + s.tap.extent - 1
        axes[s.dimension] = Axis(f"d{s.dimension}", covered)
        source[s.dimension] += s.offset
    order = [*first, *(slide.dimension for slide in slides), *last]
    padded = Read(image.tensor, tuple(source), "pad")
    copy = FlatStage(f"{stage.name}.image", tuple(axes[d] for d in order), padded)

    def pixel(at: Sequence[Index]) -> Expr:
        starts = (Index.of(s.tile.name, s.output.extent) for s in slides)
        moved = zip(slides, starts, at, strict=True)
        return substitute(copy.write, {f"d{s.dimension}": start + n for s, start, n in moved})

    body = _transformed([(s.point, s.point.extent, transforms.of_inputs) for s in slides], pixel)
    axes |= {slide.dimension: slide.tile for slide in slides}
    tiled_axes = (*(slide.point for slide in slides), *(axes[d] for d in order))
    tiled = FlatStage(f"{stage.name}.tiles", tiled_axes, body)
    read = substitute(tiled.write, {axes[d].name: image.indices[d] for d in rest})
    assert isinstance(read, Read)
    return copy, tiled, read


def _output_stages(
    stage: FlatStage,
    products: FlatStage,
    slides: list[_Slide],
    others: tuple[Axis, ...],
    filters: tuple[Axis, ...],
    transforms: Transforms,
) -> tuple[FlatStage, FlatStage]:
    """Gives the `.blocks` stage, which transforms products into outputs, and the one that untiles them."""
    maps = [
        (s.output, s.point.extent, partial(transforms.of_products, s.output.extent)) for s in slides
    ]
    body = _transformed(
        maps,
        lambda at: substitute(
            products.write, {s.point.name: n for s, n in zip(slides, at, strict=True)}
        ),
    )
    axes = (*others, *(axis for s in slides for axis in (s.tile, s.output)), *filters)
    blocks = FlatStage(f"{stage.name}.blocks", axes, body)
    places: dict[str, Index] = {}
    for s in slides:
        place = Index.of(s.place.name)
        places |= {s.tile.name: place // s.output.extent, s.output.name: place % s.output.extent}
    return blocks, FlatStage(stage.name, stage.axes, substitute(blocks.write, places))


def _transformed(
    maps: Sequence[tuple[Axis, int, _Map]],
    element: Callable[[Sequence[Index]], Expr],
    at: tuple[Index, ...] = (),
) -> Expr:
    """Gives the expression that applies one linear map along each of several dimensions.

    A map is `(axis, count, apply)`: `apply` takes `count` elements along its dimension, and `axis`
    picks one of the results through a chain of `where`. `element` reads the input at a position in
    the tile, and `at` is the part of that position that the recursion has fixed so far.
    """
    if len(at) == len(maps):
        return element(at)
    axis, count, apply = maps[len(at)]
    *earlier, picked = apply(
        [_transformed(maps, element, (*at, Index((), n))) for n in range(count)]
    )
    for number, value in reversed(list(enumerate(earlier))):
        picked = Call("where", (IndexTest("eq", Index.of(axis.name) - number), value, picked))
    return picked
