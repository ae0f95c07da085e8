"""The workloads that the shipped model learns from, in many kinds and sizes.

They are made up, so that real networks' layers stay unseen and can judge the model. `operators`,
`layers`, `programs` and `tensors` draw them.

The archive of measured trials holds exactly these workloads. So add new ones at the end, and change
neither the order of the random draws nor a kind's name, which becomes part of its workloads' names.
"""

import functools
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tensor_ir.errors import WorkloadError
from tensor_ir.graph import build_graph
from tensor_ir.workload import Workload
from tuner.training.corpus import layers, operators, programs, tensors
from tuner.training.corpus.operators import Description

_Kind: TypeAlias = Callable[[random.Random], Description]

_MAX_FLOPS, _MAX_BYTES = 1.2e9, 96 * 2**20  # so that a trial stays quick
_SINGLE_THREAD_SHARE = 0.08  # the others are tuned for two threads
_BENCHMARK_SIZE = 1024  # powers of two from here up are the sizes that benchmarks use

_SCALES = (0.003, 0.2, 1, 1, 2, 3)  # one of these multiplies a kind's usual points
_LARGE_POINTS = (1.5e6, 3e6, 7e6)  # about a last-level cache, where streaming starts to pay
_WORKLOADS = 1408


class Entry(NamedTuple):
    """A workload, the most threads that it is tuned for, and whether its weights are timed cold."""

    workload: Workload
    threads: int
    has_cold_weights: bool = False


class _Section(NamedTuple):
    """A section is a stretch of the corpus, whose workloads take its kinds in turn.

    Each kind comes with the points that its main stage has at least, or None for one of `_LARGE_POINTS`.
    """

    first: int  # the number of its first workload
    kinds: Sequence[tuple[_Kind, float | None]]
    is_scaled: bool = False


@functools.cache
def corpus() -> list[Entry]:
    """Gives all the workloads. They are the same on every call."""
    return [_entry(number) for number in range(_WORKLOADS)]


def family_of(workload: Workload) -> str:
    """Names the family of programs that a workload of the corpus belongs to."""
    kind = workload.name.rpartition("_")[0]
    return next(family for family, kinds in _FAMILIES.items() if kind in kinds.split())


def _entry(number: int) -> Entry:
    """Draws one workload, again and again until it has a suitable size."""
    rng = random.Random(number)
    kind, points = _kind(number, rng)
    workload = None
    while workload is None:
        workload = _if_suitable({"name": f"{kind.__name__}_{number}"} | kind(rng), points)
    threads = 1 if rng.random() < _SINGLE_THREAD_SHARE else 2
    return Entry(workload, threads, kind in _COLD_KINDS)


def _kind(number: int, rng: random.Random) -> tuple[_Kind, float]:
    """Gives the kind of a workload, and the points that its main stage has at least."""
    section = next(section for section in reversed(_SECTIONS) if section.first <= number)
    kind, points = section.kinds[number % len(section.kinds)]
    scale = rng.choice(_SCALES)
    if section.is_scaled and points:
        return kind, points * scale
    large_points = rng.choice(_LARGE_POINTS)  # it is drawn even if unused, as for the archive
    return kind, points or large_points


def _if_suitable(description: Description, least_points: float) -> Workload | None:
    """Gives the workload if it is valid, within the limits, and has a stage of `least_points`."""
    try:
        workload = Workload.parse(description)
    except WorkloadError:  # a window larger than its image, for one
        return None
    graph, ends = build_graph(workload.program), workload.inputs + workload.outputs
    is_small = graph.flops <= _MAX_FLOPS and sum(t.size_bytes for t in ends) <= _MAX_BYTES
    main = max(graph.stages, key=lambda stage: stage.points)
    # Large powers of two on every axis are the shapes of benchmarks, which must stay unseen too.
    is_benchmark = all(
        size >= _BENCHMARK_SIZE and size.bit_count() == 1 for size in main.extents.values()
    )
    return workload if is_small and main.points >= least_points and not is_benchmark else None


def _mixed(*shares: tuple[_Kind, int, float]) -> list[tuple[_Kind, float]]:
    """Repeats each kind as often as its share says, in a shuffled order that is always the same."""
    kinds = [(kind, points) for kind, share, points in shares for _ in range(share)]
    random.Random(0).shuffle(kinds)
    return kinds


_SECTIONS = [
    # The common operators.
    _Section(0, is_scaled=True, kinds=_mixed(
        (operators.product, 13, 1e7), (operators.batched, 3, 5e6), (operators.pointwise, 8, 1e7),
        (operators.convolution, 11, 2e7), (operators.first_layer, 2, 1e7), (operators.depthwise, 4, 1e6),
        (operators.pooling, 1, 5e5), (operators.rows, 4, 1e6), (operators.attention, 3, 3e6),
        (operators.elementwise, 2, 2e6), (operators.reduction, 3, 3e6), (operators.transpose, 2, 2e6),
        (operators.stencils, 2, 1e6), (operators.other, 2, 1e6),
    )),
    # Large tensors.
    _Section(240, [
        (operators.transpose, None), (operators.rows, None), (operators.transpose, None),
        (operators.rows, None), (operators.elementwise, None), (operators.reduction, None),
    ]),
    # Windows over large images.
    _Section(270, [
        (operators.large_image, None), (operators.plain_depthwise, None), (operators.large_image, None),
        (operators.stencils, None), (operators.large_image, None), (operators.plain_depthwise, None),
    ]),
    # Workloads for which another algorithm may pay.
    _Section(306, [(operators.narrow_rows, 5e5), *3 * [(operators.small_window, 4e7)]]),
    # Weights that outgrow the L2 caches, and windows with strides.
    _Section(350, [(operators.heavy_weights, 1.5e6), (operators.strided_window, 4e7)]),
    # Quantized factors.
    _Section(390, [
        (operators.byte_product, 4e6), (operators.byte_convolution, 3e6),
        (operators.nibble_product, 2e5), (operators.byte_convolution, 2e7),
    ]),
    # The layers of models, ranges, halves and programs with no name.
    _Section(438, is_scaled=True, kinds=_mixed(
        (layers.cold_dense, 5, 8e6), (layers.cold_convolution, 7, 1e7), (layers.cold_bytes, 1, 4e6),
        (layers.inner_depthwise, 2, 5e5), (layers.masked_attention, 1, 3e6), (layers.glue, 2, 1e5),
        (layers.bare_product, 4, 2e7), (layers.bare_convolution, 5, 2e7), (layers.strided_depthwise, 2, 5e5),
        (layers.ranged, 2, 1e6), (layers.halves, 2, 2e6), (layers.loop_product, 1, 2e6),
        (programs.pipeline, 11, 6e5), (programs.pairs, 4, 4e6), (programs.products, 4, 4e6),
        (programs.window, 3, 4e6), (programs.short_axes, 3, 5e5), (programs.contraction, 1, 4e6),
    )),
    # Tensors of more axes and lopsided sizes, and more layers.
    _Section(738, is_scaled=True, kinds=_mixed(
        (tensors.moments, 7, 4e5), (tensors.several_results, 2, 1e5), (tensors.rearranged, 4, 3e5),
        (tensors.volume, 2, 3e5), (tensors.uneven_product, 7, 2e6), (tensors.self_product, 2, 4e6),
        (programs.pipeline, 4, 6e5), (programs.pairs, 1, 4e6), (programs.products, 1, 4e6),
        (programs.window, 1, 4e6), (programs.short_axes, 2, 5e5), (layers.wide_depthwise, 5, 5e5),
        (layers.bare_convolution, 8, 2e7), (layers.bare_product, 2, 2e7), (operators.first_layer, 1, 1e7),
        (operators.large_image, 2, 1e7), (operators.small_window, 2, 4e7), (layers.cold_dense, 2, 8e6),
        (layers.cold_convolution, 4, 1e7), (layers.inner_depthwise, 1, 5e5),
    )),
    # Small images of many channels.
    _Section(1338, [(layers.deep_convolution, 1e7)], is_scaled=True),
]  # fmt: skip
_COLD_KINDS = (layers.cold_dense, layers.cold_convolution, layers.cold_bytes)
_FAMILIES = {
    "products": "product batched pointwise heavy_weights cold_dense bare_product loop_product contraction",
    "convolutions": "convolution first_layer small_window strided_window large_image cold_convolution "
    "bare_convolution deep_convolution",
    "depthwise": "depthwise plain_depthwise narrow_rows pooling inner_depthwise strided_depthwise "
    "wide_depthwise",
    "rows": "rows attention masked_attention ranged",
    "memory": "elementwise reduction transpose stencils glue",
    "narrow": "byte_product byte_convolution nibble_product cold_bytes halves",
    "nameless": "other pipeline pairs products window short_axes moments several_results rearranged "
    "volume uneven_product self_product",
}
