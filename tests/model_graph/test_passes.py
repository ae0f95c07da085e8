"""The rules that simplify a network: each saves a kernel or a step, and none changes an answer."""

import numpy as np
import onnx
import pytest

from model_graph.image_layout import CHANNELS_LAST
from model_graph.layouts import usual_channels_last
from model_graph.onnx.reading import read_model
from model_graph.origins import layer_name
from model_graph.passes import simplified_groups
from model_graph.writing import write_group
from tensor_ir.plan.planner import graph_for
from tensor_ir.targets.host_cpu import host_target
from tests.linked_models import layer_for, random_array
from tests.model_graph.onnx_models import model, read, run_onnxruntime
from tuner.models.linking import link

WEIGHTS = {
    "m": random_array(8, 8, seed=1),
    "wide": random_array(8, 24, seed=2),
    "w": random_array(8, 8, 3, 3, seed=3),
    "b": random_array(8, seed=4),
    "half": np.float32(0.5),
    "zero": np.float32(0),
}
IMAGE, TOKENS = "float[2,8,3,4] x", "float[2,12,8] x"
CONVOLVED = "c = Conv<pads = [1,1,1,1]>"
GUARDED = """s0 = MatMul(q, k)  s = Add(s0, mask)  p = Softmax(s)
    bad = IsNaN(p)  g = Where(bad, zero, p)  y = MatMul(g, v)"""
ATTENDED = "float[2,5,4] q, float[2,4,6] k, float[2,6,3] v, float[5,6] mask"


def network(inputs, nodes, outputs="float[] y", **numbers):
    return model(f"net ({inputs}) => ({outputs}) {{ {nodes} }}", **WEIGHTS, **numbers)


def run(made, folder, **given):
    """Compares the compiled model with ONNX Runtime, and gives its workloads and its outputs."""
    onnx.save(made, folder / "model.onnx")
    graph, target = read_model(folder / "model.onnx", {}), host_target().with_threads(1)
    simplified_groups(graph.network)  # a front end may ask twice
    groups = simplified_groups(graph.network)
    last = dict.fromkeys(usual_channels_last(graph, groups), CHANNELS_LAST)
    fused = [write_group(group, layer_name(group), last) for group in groups]
    layers = [layer_for(f.workload, f.inputs, f.outputs, target, last) for f in fused]
    inputs = enumerate(graph.inputs.items())
    feed = {name: random_array(*x.shape, seed=n) for n, (name, x) in inputs} | given
    found = link(graph, layers, target).run(feed)
    for ours, theirs in zip(found, run_onnxruntime(made, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    return [f.workload for f in fused], found


# For each: the inputs, the nodes, their integer constants, and the operators of each kernel.
CASES = {
    "a scale behind the split into heads": (
        TOKENS,
        "q = MatMul(x, m)  r = Reshape(q, heads)  t = Transpose<perm = [0,2,1,3]>(r)  "
        "s = Mul(t, half)  y = Softmax(s)",
        {"heads": [2, 12, 2, 4]},
        ["MatMul", "Mul+Softmax"],  # the reduction computes it on the way
    ),
    "a bias and a residual behind a reshape": (
        TOKENS,
        "f = Reshape(x, rows)  p = MatMul(f, m)  r = Reshape(p, back)  a = Add(r, b)  "
        "e = Erf(a)  g = Mul(a, e)  y = Add(g, x)",
        {"rows": [24, 8], "back": [2, 12, 8]},
        ["MatMul+Add*2+Erf+Mul"],
    ),
    "a residual behind a transpose": (
        IMAGE,
        f"{CONVOLVED}(x, w)  t = Transpose<perm = [0,2,3,1]>(c)  p = MatMul(t, m)  "
        "u = Transpose<perm = [0,3,1,2]>(p)  a = Add(u, x)  y = Conv<pads = [1,1,1,1]>(a, w)",
        {},
        ["Conv", "MatMul+Add", "Conv"],
    ),
    "tokens that become an image and tokens again": (
        TOKENS,
        f"t = Transpose<perm = [0,2,1]>(x)  i = Reshape(t, image)  {CONVOLVED}(i, w)  "
        "f = Reshape(c, flat)  u = Transpose<perm = [0,2,1]>(f)  y = Add(u, b)",
        {"image": [2, 8, 3, 4], "flat": [2, 8, 12]},
        ["Conv+Add"],
    ),
    "slices that are split into heads": (
        TOKENS,
        "p = MatMul(x, wide)  q, k, v = Split<axis = 2>(p)  "
        "r = Reshape(q, heads)  s = Reshape(v, heads)  y = Mul(r, s)",
        {"heads": [2, 12, 2, 4]},
        ["MatMul", "Mul"],
    ),
    "a roll": (
        TOKENS,
        "a = Slice(x, five, end, one)  c = Slice(x, start, five, one)  y = Concat<axis = 1>(a, c)",
        {"start": [0], "five": [5], "end": [12], "one": [1]},
        ["Concat"],
    ),
    "channels that are joined in blocks": (
        IMAGE,
        f"{CONVOLVED}(x, w)  j = Concat<axis = 1>(c, x)  k = Concat<axis = 1>(j, c)  y = Relu(k)",
        {},
        ["Conv", "Concat", "Concat+Relu"],
    ),
    "an enlarged image that is joined to another": (
        f"{IMAGE}, float[2,8,6,8] skip",
        f"{CONVOLVED}(x, w)  r = Resize(c, , twice)  j = Concat<axis = 1>(r, skip)  "
        "y = MaxPool<kernel_shape = [2,2]>(j)",
        {"twice": np.float32([1, 1, 2, 2])},
        ["Conv", "Concat", "MaxPool"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_views_need_no_kernel_and_keep_no_epilogue_apart(name, tmp_path):
    inputs, nodes, numbers, kernels = CASES[name]
    workloads, _ = run(network(inputs, nodes, **numbers), tmp_path)
    assert [workload.name.rpartition("(")[2][:-1] for workload in workloads] == kernels


NORM = "BatchNormalization({}, scale, b, mean, variance)"


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        (f"c = Conv(x, w)  y = {NORM.format('c')}", [2]),
        (f"c = Conv(x, w, b)  y = {NORM.format('c')}", [2]),
        (f"c = Conv(x, w, b)  n = {NORM.format('c')}  y = {NORM.format('n')}", [2]),
        (f"t = Transpose<perm = [3,1,2,0]>(turned)  c = Conv(x, t)  y = {NORM.format('c')}", [2]),
        (f"c = Conv(x, w)  n = {NORM.format('c')}  y = Add(n, c)", [5]),
        (f"c = Conv(x, w, b)  n = {NORM.format('c')}  y = Add(n, c)", [5]),
        (f"c = ConvTranspose(x, w, b)  y = {NORM.format('c')}", [5]),
    ],
    ids=["plain", "bias", "twice", "turned", "read", "bias and read", "transposed"],
)
def test_a_batch_norm_is_folded_into_a_convolution_that_only_it_reads(nodes, constants, tmp_path):
    scale, mean, deviation = (random_array(8, seed=seed) for seed in (5, 6, 7))
    terms = {"scale": scale, "mean": mean, "variance": deviation**2 + 0.5}
    made = network(IMAGE, nodes, turned=random_array(3, 8, 3, 8), **terms)
    workloads, _ = run(made, tmp_path)
    assert [sum(x.constant for x in workload.inputs) for workload in workloads] == constants


def test_the_queries_are_scaled_by_their_projection_and_the_keys_are_stored_transposed():
    nodes = """p = MatMul(x, m)  r = Reshape(p, heads)
        q0 = Transpose<perm = [0,2,1,3]>(r)  k0 = Transpose<perm = [0,2,3,1]>(r)
        q = Mul(q0, half)  k = Mul(k0, half)  y = MatMul(q, k)"""
    fused = read(network(TOKENS, nodes, heads=[2, 12, 2, 4])).fused
    assert [[y.shape for y in f.outputs] for f in fused] == [
        [(2, 12, 8), (2, 12, 8)],
        [(2, 2, 4, 12)],
        [(2, 2, 12, 12)],
    ]


def test_a_guarded_softmax_keeps_its_answers_for_rows_that_are_not_finite(tmp_path):
    mask, v = np.zeros((5, 6), np.float32), random_array(2, 6, 3)
    mask[0], mask[1, 2], mask[2, 3], mask[3, 1:] = -np.inf, np.inf, np.nan, -np.inf
    v[1, 4, 0] = np.inf  # even a weight of zero makes this NaN
    [workload], [y] = run(network(ATTENDED, GUARDED), tmp_path, mask=mask, v=v)
    assert not y[0, :3].any() and np.isnan(y[1, :4, 0]).all()
    assert "/" not in "".join(workload.lines[:-1])
    stages = graph_for(workload.program, ("running_softmax",)).stages
    assert "quiet_softmax" in [stage.reducer for stage in stages]


def test_weights_that_the_model_gives_out_keep_their_guard(tmp_path):
    mask = np.zeros((5, 6), np.float32)
    mask[0] = -np.inf
    _, (_, g) = run(network(ATTENDED, GUARDED, "float[] y, float[] g"), tmp_path, mask=mask)
    np.testing.assert_allclose(g.sum(-1), [[0, 1, 1, 1, 1]] * 2, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_views_and_arithmetic(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shapes = [(2, 8, 3, 4), (2, 8, 12), (16, 12), (2, 2, 4, 3, 4), (2, 1, 8, 12), (2, 12, 8)]
    nodes, numbers, made = [f"{CONVOLVED}(x, w)"], {}, {"c": shapes[0]}
    for step in range(7):
        (last, shape), name = list(made.items())[-1], f"v{step}"
        match rng.choice(["Transpose", "Reshape", "Sub", "Mul"]):
            case "Transpose":
                order = rng.permutation(len(shape)).tolist()
                nodes.append(f"{name} = Transpose<perm = {order}>({last})")
                shape = tuple(shape[n] for n in order)
            case "Reshape":
                shape = numbers[f"n{step}"] = list(shapes[rng.integers(len(shapes))])
                nodes.append(f"{name} = Reshape({last}, n{step})")
            case "Sub":
                other = rng.choice([key for key, sizes in made.items() if sizes == shape])
                nodes.append(f"e{step} = Erf({last})  {name} = Sub({other}, e{step})")
            case "Mul":
                sizes = [rng.choice([1, size]) for size in shape[rng.integers(len(shape)) :]]
                numbers[f"n{step}"] = random_array(*sizes, seed=step)
                nodes.append(f"{name} = Mul({last}, n{step})")
        made[name] = tuple(shape)
    workloads, _ = run(network(IMAGE, "  ".join([*nodes, "y = Relu(v6)"]), **numbers), tmp_path)
    assert len(workloads) <= 5
