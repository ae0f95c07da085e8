"""Linking gives every tensor a place, and keeps each weight once."""

import operator
from dataclasses import replace

import numpy as np
import pytest

from model_graph.nodes import Value
from tensor_ir.errors import ArgumentError, InputError, TargetError, TuningError
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.workload import Workload
from tests.building import program
from tests.linked_models import Draft, assert_close, layer_for, random_array, residual_model
from tilewright_runtime.model import cpu_linker as linker
from tuner.models.linking import link

X = random_array(64, 96)
WEIGHT_BYTES = 96 * 96 * 4


def test_a_value_survives_until_its_last_reader():
    model, expected = residual_model()
    (y,) = model.run({"x": X})
    assert_close(y, expected(X)[-1])


def test_the_arena_does_not_grow_with_depth_and_a_tied_weight_is_packed_once():
    def chain(depth):
        draft = Draft()
        x, weight = draft.input("x", 64, 96), draft.weight(96, 96)
        expected = X.astype(float)
        for _ in range(depth):
            x, expected = draft.dense(x, weight), np.maximum(expected @ draft.arrays[weight], 0)
        model = draft.link(y=x)
        assert_close(model.run({"x": X})[0], expected)
        return model

    short, long = chain(4), chain(12)
    assert long.arena_bytes == short.arena_bytes
    assert WEIGHT_BYTES <= long.weights_bytes < 1.5 * WEIGHT_BYTES


def test_equal_binaries_are_loaded_once_and_packed_weights_are_not_kept_raw(monkeypatch):
    loaded, load = [], linker.LoadedObject
    monkeypatch.setattr(linker, "LoadedObject", lambda *given: loaded.append(1) or load(*given))
    draft = Draft()
    x = draft.input("x", 64, 96)
    graph = draft.graph(y=draft.dense(draft.dense(x, draft.weight(96, 96)), draft.weight(96, 96)))
    first, second = draft.layers()
    assert first.binary.bind_inputs
    model = link(graph, [first, second._replace(binary=replace(second.binary))], draft.target)
    assert len(loaded) == 1
    assert model.weights_bytes == 2 * first.binary.packed_bytes


def test_outputs_may_be_inputs_weights_reshapes_and_each_other():
    draft = Draft()
    x, weight, reshape = draft.input("x", 64, 96), draft.weight(96, 96), draft.network.reshape
    draft.input("unused", 3)
    y = draft.dense(x, weight)
    model = draft.link(
        flat_y=reshape(y, [64 * 96]), y=y, again=y, x=x, flat_x=reshape(x, [96, 64]),
        weight=weight, flat_weight=reshape(weight, [96 * 96]), z=draft.dense(y, weight),
    )  # fmt: skip
    outputs = model.run({"x": X, "unused": random_array(3)})
    w = draft.arrays[weight]
    hidden = np.maximum(X @ w, 0)
    expected = [hidden.ravel(), hidden, hidden, X, X.reshape(96, 64), w, w.ravel()]
    for actual, wanted in zip(outputs, [*expected, np.maximum(hidden @ w, 0)], strict=True):
        assert_close(actual, wanted)
    assert all(output.flags.owndata and output.flags.writeable for output in outputs)


def test_a_model_needs_no_layers():
    draft = Draft()
    model = draft.link(y=draft.input("x", 64, 96))
    np.testing.assert_array_equal(model.run({"x": X})[0], X)
    assert model.profile({"x": X}).to_json()["layers"] == []


def test_a_layer_reads_a_reshape_of_what_another_wrote():
    draft = Draft()
    x, weight = draft.input("x", 64, 96), draft.weight(96, 96)
    folded = draft.network.reshape(draft.dense(x, weight), [96, 64])
    folded.name = "folded"
    model = draft.link(y=draft.network.matmul(weight, folded))
    w = draft.arrays[weight]
    assert_close(model.run({"x": X})[0], w @ np.maximum(X @ w, 0).reshape(96, 64))


def test_a_layers_values_follow_its_workload_and_not_the_canonical_program():
    workload = program("P[i] = B[i] - 2 * A[i]", "Q[i] = A[i] * B[i]", A=[8], B=[8])
    workload = replace(workload, outputs=workload.outputs[::-1])
    assert [workload.labels.tensors[t.name] for t in workload.program.inputs] == ["B", "A"]
    draft = Draft()
    inputs = [draft.input("a", 8), draft.input("b", 8)]
    q, p = Value("q", (8,), "float32"), Value("p", (8,), "float32")
    layer = layer_for(workload, inputs, [q, p], draft.target)
    model = link(draft.graph(p=p, q=q), [layer], draft.target)
    a, b = random_array(2, 8)
    assert_close(np.array(model.run({"a": a, "b": b})), np.array([b - 2 * a, a * b]))
    assert_close(np.array(next(model.trace({"a": a, "b": b}))), np.array([a * b, b - 2 * a]))


def test_a_constant_that_layers_compute_is_known_before_another_packs_it():
    draft = Draft()
    x, weight = draft.input("x", 64, 96), draft.weight(96, 96)
    doubled = draft.add(weight, weight)
    fourfold = draft.add(doubled, doubled)
    y = draft.network.matmul(x, fourfold)
    layers = [draft.layer_of(value) for value in (doubled, fourfold, y)]
    assert layers[-1].binary.bind_inputs
    model = link(draft.graph(y=y), layers, draft.target)
    assert_close(model.run({"x": X})[0], X @ (4 * draft.arrays[weight]))


def test_a_constant_is_stored_with_its_channels_last_if_a_layer_reads_it_so():
    draft = Draft()
    x, weight = draft.input("x", 1, 3, 4, 5), draft.weight(1, 3, 4, 5)
    y = draft.network.map(operator.sub, x, weight)
    graph, image = draft.graph(y=y), random_array(1, 3, 4, 5)
    model = link(graph, [draft.layer_of(y, {weight})], draft.target)
    assert_close(model.run({"x": image})[0], image - draft.arrays[weight])
    with pytest.raises(TuningError, match="has x with its channels last"):
        link(graph, [draft.layer_of(y, {x})], draft.target)


def test_an_index_out_of_range_names_its_layer_and_spoils_no_later_run():
    workload = Workload.parse({
        "name": "embedding",
        "program": "Y[i,j] = E[ids[i], j]",
        "inputs": {"ids": {"shape": [4], "dtype": "int64"}, "E": [1000, 8]},
        "constants": ["E"],
    })  # fmt: skip
    draft, y = Draft(), Value("y", (4, 8), "float32")
    ids, table = draft.input("ids", 4, dtype="int64"), draft.weight(1000, 8)
    layer = layer_for(workload, [ids, table], [y], draft.target)
    model = link(draft.graph(y=y), [layer], draft.target)
    for call in (model.run, model.profile, lambda feed: list(model.trace(feed))):
        with pytest.raises(ArgumentError, match="an index was out of range in layer embedding"):
            call({"ids": np.array([0, 1, 1000, 2])})
    feed = {"ids": np.array([0, 999, -1, 2])}
    np.testing.assert_array_equal(model.run(feed)[0], draft.arrays[table][feed["ids"]])
    assert model.profile(feed).to_json()["layers"][0]["bytes"] < 1000  # only rows that it reads


def test_what_cannot_be_linked_is_refused(monkeypatch):
    draft = Draft()
    weight = draft.weight(96, 96)
    graph = draft.graph(y=draft.dense(draft.input("x", 64, 96), weight))
    layers = draft.layers()
    foreign = next(t for t in PRESETS.values() if t.architecture != draft.target.architecture)
    with pytest.raises(TargetError, match="cannot compile a model for"):
        link(graph, layers, foreign)
    with pytest.raises(TuningError, match="no layer computes"):
        link(graph, [], draft.target)
    draft.arrays[weight] = random_array(96, 95)
    with pytest.raises(InputError, match=r"w0 should be float32 of shape \(96, 96\)"):
        link(graph, layers, draft.target)
    monkeypatch.setattr(linker, "available_memory_bytes", lambda: 1000)
    with pytest.raises(TuningError, match="1,000 are available"):
        link(graph, layers, draft.target)
