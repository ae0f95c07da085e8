"""Joining and blocking a model's layers. The kernels really run, but the times that decide are made up."""

import pytest

from model_graph.changes import apart, with_changes
from model_graph.joins import possible_joins
from model_graph.onnx.reading import read_model
from model_graph.passes import simplified_groups
from tests.tilewright.test_models import assert_right, saved
from tilewright.models import compile_onnx
from tuner.backends.cpu import CpuBackend
from tuner.models import layering, regrouping, searching
from tuner.models.contests import Contests, Times

WEIGHTS = dict.fromkeys("uvw", (32, 32))
CHAIN = "a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w)"
SIBLINGS = "a = MatMul(x, u)  b = MatMul(x, v)  c = MatMul(a, w)  d = MatMul(b, w)  y = Mul(c, d)"
RESIDUAL = "a = MatMul(x, u)  b = MatMul(a, v)  c = MatMul(b, w)  y = Add(c, a)"
BLOCK = """block (float[2,8,9,9] x) => (float[2,8,5,5] y) {
    a = Conv(x, u)  b = Relu(a)
    c = Conv<group = 16, pads = [1, 1, 1, 1], strides = [2, 2]>(b, v)  y = Conv(c, w) }"""


def dense(folder, body, outputs="float[16,32] y"):
    return saved(folder, f"dense (float[16,32] x) => ({outputs}) {{ {body} }}", **WEIGHTS)


def joins_of(path):
    graph = read_model(path, {})
    groups = simplified_groups(graph.network)
    return groups, possible_joins(groups, graph.outputs.values())


@pytest.mark.parametrize(
    ("body", "outputs", "places"),
    [
        (CHAIN, "float[16,32] y", [(0, 1), (1, 2)]),
        (CHAIN, "float[16,32] y, float[16,32] a", [(1, 2)]),
        (RESIDUAL, "float[16,32] y", [(1, 2)]),
        (SIBLINGS, "float[16,32] y", [(0, 2), (1, 3), (2, 3), (0, 1)]),
    ],
    ids=["chain", "an output between", "two readers", "siblings"],
)
def test_a_layer_can_join_its_only_reader_or_a_sibling(tmp_path, body, outputs, places):
    assert [join.places for join in joins_of(dense(tmp_path, body, outputs))[1]] == places


def test_a_joined_chain_runs_where_its_consumer_did(tmp_path):
    groups, joins = joins_of(dense(tmp_path, SIBLINGS))
    assert list(with_changes(groups, apart([joins[0], joins[-1]]))) == [(1,), (0, 2), (3,)]


@pytest.fixture
def layers_of(monkeypatch):
    """Gives a function that compiles and checks a model, in which changes take `share` of the time."""
    hold = Contests.hold
    monkeypatch.setattr(layering, "_LEAST_MOVED_BYTES", 0)
    monkeypatch.setattr(regrouping, "_BYTES_PER_S", 1)
    monkeypatch.setattr(CpuBackend, "channel_blocks", lambda *_: [])
    monkeypatch.setattr(searching.ModelSearch, "run", lambda self, _: (self._first, 1))

    def compiled(path, share=None):
        def scaled(self, challenger, _, places):
            first_s = hold(self, challenger, 0, places).first_s
            return Times(first_s, [latency_s * share for latency_s in first_s])

        monkeypatch.setattr(Contests, "hold", scaled)
        unset = dict.fromkeys(["dims", "threads", "db", "server", "token", "progress"])
        done = compile_onnx(path, precision="float32", target="cpu", seconds=share and 600, **unset)
        assert_right(done.model, path)
        return done.layers

    return compiled


@pytest.mark.slow
def test_joins_are_remembered_until_they_lose(tmp_path, layers_of):
    path = saved(tmp_path, BLOCK, u=(16, 8, 1, 1), v=(16, 1, 3, 3), w=(8, 16, 1, 1))
    counts = [len(layers_of(path, share)) for share in (None, 0.5, None, 0.99, None)]
    assert counts == [3, 1, 1, 3, 3]


@pytest.mark.slow
def test_products_of_one_input_become_a_layer_with_two_outputs(tmp_path, layers_of):
    path = dense(tmp_path, "y = MatMul(x, u)  z = MatMul(x, v)", "float[16,32] y, float[16,32] z")
    assert [len(layer.outputs) for layer in layers_of(path, 0.5)] == [2]


@pytest.mark.slow
def test_a_join_whose_kernel_is_wrong_is_not_made(tmp_path, layers_of, faults):
    faults("wrong")
    assert len(layers_of(dense(tmp_path, CHAIN), 0.5)) == 3


@pytest.mark.slow
def test_blocks_are_remembered_until_they_lose(tmp_path, layers_of, monkeypatch):
    monkeypatch.setattr(CpuBackend, "channel_blocks", lambda *_: [8])
    monkeypatch.setattr(layering, "possible_joins", lambda *_: [])
    path = saved(tmp_path, BLOCK, u=(16, 8, 1, 1), v=(16, 1, 3, 3), w=(8, 16, 1, 1))
    shapes = [
        layers_of(path, share)[0].answer.task.workload.outputs[0].shape
        for share in (None, 0.95, None, 0.99, None)
    ]
    last, blocked = (2, 9, 9, 16), (2, 2, 9, 9, 8)
    assert shapes == [last, blocked, blocked, last, last]
