"""Images whose channels are in blocks: which ones may be, and that every reader finds their elements."""

import numpy as np
import onnx
import pytest

from model_graph.changes import with_changes
from model_graph.image_layout import CHANNELS_LAST, ImageLayout
from model_graph.onnx.reading import read_model
from tensor_ir.index import Index
from tensor_ir.targets.host_cpu import host_target
from tests.model_graph.onnx_models import model
from tests.tilewright.test_models import assert_right
from tuner.backends.cpu import CpuBackend
from tuner.models import layering
from tuner.models.building import KernelBuilder
from tuner.models.layering import Layering
from tuner.models.linking import link

BLOCK = 4
WEIGHTS = {
    "first": (16, 3, 1, 1), "last": (2, 16, 1, 1), "dense": (16, 16, 3, 3), "each": (16, 1, 3, 3),
    "halves": (16, 8, 1, 1), "odd": (10, 16, 1, 1), "back": (16, 10, 1, 1), "wide": (24, 16, 1, 1),
    "narrow": (16, 24, 1, 1), "up": (16, 16, 3, 3), "scale": (16,), "picture": (1, 16, 6, 6),
}  # fmt: skip
NUMBERS = {
    "twice": np.float32([1, 1, 2, 2]), "borders": [0, 3, 0, 0, 0, 5, 0, 0], "cut": [6, 10],
    "ones": [1], "backwards": [-1], "start": [-17], "order": [3, 15, 0, 7] * 4,
}  # fmt: skip
BODIES = {
    "dense": "z = Conv <pads = [1,1,1,1]> (a, dense)",
    "depthwise": "z = Conv <group = 16, strides = [2,2], pads = [1,1,1,1]> (a, each)",
    "grouped": "z = Conv <group = 2> (a, halves)",
    "transposed": "z = ConvTranspose <strides = [2,2]> (a, up)",
    "residual": "b = Identity(a)  c = Conv <pads = [1,1,1,1]> (b, dense)  z = Add(c, b)",
    "gate": "g = GlobalAveragePool(a)  z = Mul(a, g)",
    "pool": "z = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> (a)",
    "resize": "z = Resize(a, , twice)",
    "split and join": "l, r = Split <axis = 1> (a, cut)  z = Concat <axis = 1> (r, l)",
    "padded channels": "p = Pad(a, borders)  z = Conv(p, narrow)",
    "reversed channels": "z = Slice(a, backwards, start, ones, backwards)",
    "across channels": "z = Softmax <axis = 1> (a)",
    "norm": "z = InstanceNormalization(a, scale, scale)",
    "constant image": "z = Sub(a, picture)",
    "two runs": "b = Conv(a, wide)  c = Conv(b, narrow)  d = Conv(c, odd)  z = Conv(d, back)",
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(layering, "_LEAST_MOVED_BYTES", 0)
    monkeypatch.setattr(CpuBackend, "channel_blocks", lambda *_: [BLOCK])


def read(folder, body):
    text = f"net (float[2,3,6,6] x) => (y) {{ a = Conv(x, first)  {body}  y = Conv(z, last) }}"
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal(size, np.float32) for name, size in WEIGHTS.items()}
    used = {name: array for name, array in (arrays | NUMBERS).items() if name in text}
    onnx.save(model(text, **used), path := folder / "model.onnx")
    graph = read_model(path, {})
    return path, graph, Layering(graph, "float32")


def blockings(cut, groups):
    return [change for change, _ in cut.changes(cut.rounds[-1], groups, host_target())]


@pytest.mark.parametrize("layout", [CHANNELS_LAST, ImageLayout(BLOCK)])
def test_indices_and_arrays_agree_on_where_an_element_lies(layout):
    image = np.arange(2 * 12 * 3 * 5).reshape(2, 12, 3, 5)
    stored = layout.arranged(image)
    for at in np.ndindex(image.shape):
        place = layout.place([Index((), n) for n in at])
        assert stored[tuple(index.offset for index in place)] == image[at]
        assert tuple(index.offset for index in layout.element(place)) == at
    np.testing.assert_array_equal(layout.restored(stored), image)


def test_a_run_ends_where_the_channels_change_and_needs_whole_blocks(tmp_path):
    *_, cut = read(tmp_path, BODIES["two runs"])
    assert [c.places for c in blockings(cut, cut.groups)] == [(0, 1), (1, 2), (2, 3), (4, 5)]


def test_a_run_goes_on_through_aliases_and_residuals(tmp_path):
    *_, cut = read(tmp_path, BODIES["residual"])
    assert [change.places for change in blockings(cut, cut.groups)] == [(0, 1, 2)]


def test_channels_that_are_picked_by_data_stay_whole(tmp_path):
    *_, cut = read(tmp_path, "z = Gather <axis = 1> (a, order)")
    assert blockings(cut, cut.groups) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", BODIES)
def test_a_model_is_right_as_one_run_after_another_is_blocked(tmp_path, name):
    path, graph, cut = read(tmp_path, BODIES[name])
    groups, runs = cut.groups, len(blockings(cut, cut.groups))
    assert runs
    with KernelBuilder(host_target(), None) as builder:
        for number in range(runs):
            groups = list(with_changes(groups, [blockings(cut, groups)[number]]).values())
            layers = cut.layers(groups, builder.look_up(cut.workloads(groups)))
            assert ImageLayout(BLOCK) in layers[0].layouts.values()
            assert_right(link(graph, layers, builder.target), path)
