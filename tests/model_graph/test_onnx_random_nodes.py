"""Nodes with random attributes, at random opsets, against ONNX Runtime.

Where ONNX Runtime gives a result, ours must equal it or the node must be refused by name. A longer hunt:

    SEEDS=0:3000 pytest -s -m slow tests/model_graph/test_onnx_random_nodes.py
"""

import collections
import os
import random

import numpy as np
import pytest
from onnx import helper

from tests.building import require_module
from tests.model_graph.onnx_models import model_of, read, reasons, run_kernels, run_onnxruntime

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:120").split(":")))
OPSETS = (7, 9, 10, 11, 12, 13, 17, 18, 19, 21, 22)


def sizes(rng, count, least=1, most=5):
    return [rng.randint(least, most) for _ in range(count)]


def some(rng, **attributes):
    """About half of them, so that defaults are tried too."""
    return {name: value for name, value in attributes.items() if rng.random() < 0.6}


def padding(rng, window):
    if rng.random() < 0.4:
        return {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET"])}
    return some(rng, pads=[rng.randrange(size) for size in window * 2])


def convolution(rng, opset):
    rank, groups = rng.choice([1, 1, 2, 2, 3]), rng.choice([1, 1, 2, 3])
    window, (channels, filters) = sizes(rng, rank, 1, 4), sizes(rng, 2, 1, 3)
    attributes = padding(rng, window) | {"group": groups}
    attributes |= some(rng, strides=sizes(rng, rank, 1, 3), kernel_shape=window)
    if rng.random() < 0.3:
        attributes["dilations"] = sizes(rng, rank, 1, 3)
    x, bias = (
        [2, groups * channels, *sizes(rng, rank, 2, 8)],
        [[groups * filters]][: rng.randrange(2)],
    )
    if rng.random() < 0.4:
        return "Conv", [x, [groups * filters, channels, *window], *bias], attributes
    strides = attributes.get("strides", [1] * rank)
    attributes |= some(rng, output_padding=[rng.randrange(stride) for stride in strides])
    if rng.random() < 0.3:
        pairs = zip(x[2:], strides, strict=True)
        attributes["output_shape"] = [size * stride + rng.randint(-1, 1) for size, stride in pairs]
    return "ConvTranspose", [x, [groups * channels, filters, *window], *bias], attributes


def pool(rng, opset):
    operator, rank = rng.choice(["MaxPool", "AveragePool"]), rng.choice([1, 1, 2, 2, 3])
    window = sizes(rng, rank, 1, 4)
    attributes = padding(rng, window) | some(rng, strides=sizes(rng, rank, 1, 4))
    if opset >= 10:
        attributes |= some(rng, ceil_mode=1)
    if operator == "AveragePool":
        attributes |= some(rng, count_include_pad=1)
    # ONNX Runtime leaves the dilation out of a SAME padding, against the specification.
    if opset >= (10 if operator == "MaxPool" else 19) and "SAME" not in attributes.get(
        "auto_pad", ""
    ):
        attributes |= some(rng, dilations=sizes(rng, rank, 1, 2))
    return operator, [[1, 2, *sizes(rng, rank, 2, 9)]], attributes | {"kernel_shape": window}


def gemm(rng, opset):
    m, n, k = sizes(rng, 3)
    attributes = some(rng, transA=1, transB=1, alpha=-0.5, beta=rng.choice([0.0, 2.0]))
    a = [k, m] if "transA" in attributes else [m, k]
    b = [n, k] if "transB" in attributes else [k, n]
    return "Gemm", [a, b, rng.choice([[], [1], [n], [m, 1], [1, n], [m, n]])], attributes


def reduction(rng, opset):
    kind = rng.choice(["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum"])
    x, attributes = sizes(rng, rng.randint(1, 4)), some(rng, keepdims=rng.randrange(2))
    axes = rng.sample(range(len(x)), rng.randint(0, len(x)))
    axes = [axis - len(x) * rng.randrange(2) for axis in axes]
    if opset >= (13 if kind == "Sum" else 18):
        attributes |= some(rng, noop_with_empty_axes=1)
        return f"Reduce{kind}", [x, np.array(axes, np.int64)], attributes
    return f"Reduce{kind}", [x], attributes | ({"axes": axes} if axes else {})


def norm(rng, opset):
    x = sizes(rng, rng.randint(3, 4), 2, 5)
    axis, epsilon = rng.randrange(-len(x), len(x)), some(rng, epsilon=0.25)
    variance = np.linspace(0.5, 2, x[1], dtype=np.float32)
    return rng.choice([
        (rng.choice(["Softmax", "LogSoftmax"]), [x], some(rng, axis=axis)),
        ("LayerNormalization", [x, x[axis:], x[axis:]], epsilon | {"axis": axis}),
        ("InstanceNormalization", [x, [x[1]], [x[1]]], epsilon),
        ("BatchNormalization", [x, [x[1]], [x[1]], [x[1]], variance], epsilon),
        ("LRN", [x], {"size": rng.choice([1, 3, 5])} | some(rng, alpha=0.5, beta=0.5, bias=2.0)),
    ])  # fmt: skip


def pad(rng, opset):
    x = sizes(rng, rng.randint(1, 3), 3, 6)
    if opset < 11:
        return "Pad", [x], {"pads": sizes(rng, 2 * len(x), -1, 2)} | some(rng, value=1.5)
    if opset >= 18 and rng.random() < 0.6:
        axes = np.array(rng.sample(range(-len(x), 0), rng.randint(1, len(x))))
        return "Pad", [x, np.array(sizes(rng, 2 * len(axes), -1, 2)), np.float32(2), axes], {}
    return "Pad", [x, np.array(sizes(rng, 2 * len(x), -1, 2)), np.float32(-1)], {}


def slicing(rng, opset):
    x = sizes(rng, rng.randint(1, 3), 3, 7)
    axes = rng.sample(range(len(x)), rng.randint(1, len(x)))
    steps = [rng.choice([1, 2, -1, -3]) if opset >= 10 else 1 for _ in axes]
    starts = [rng.choice([0, 1, -3, -20] if step > 0 else [-1, 2, 20, -20]) for step in steps]
    ends = [rng.choice([-1, 3, 2**63 - 1] if step > 0 else [0, -20, -(2**63)]) for step in steps]
    if opset < 10:
        return "Slice", [x], {"starts": starts, "ends": ends, "axes": axes}
    return "Slice", [x, *map(np.array, (starts, ends, axes, steps))], {}


def einsum(rng, opset):
    lengths = dict(zip("abAB", sizes(rng, 4, 2, 4), strict=True))
    terms = ["".join(rng.sample("abAB", rng.randint(1, 3))) for _ in range(rng.randint(1, 3))]
    letters, dots = sorted(set("".join(terms))), rng.choice(["", "..."])
    result = "->" + dots + "".join(rng.sample(letters, rng.randint(0, len(letters))))
    shapes = [[rng.choice([1, 3])] * bool(dots) + [lengths[x] for x in term] for term in terms]
    equation = ",".join(dots + term for term in terms) + rng.choice(["", result])
    return "Einsum", shapes, {"equation": equation}


DRAWS = (convolution, convolution, pool, pool, gemm, reduction, norm, pad, slicing, einsum)


def random_model(seed):
    """A list is the shape of an input, and an array is a constant."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    opset = rng.choice(OPSETS)
    operator, operands, attributes = DRAWS[seed % len(DRAWS)](rng, opset)
    named = {f"x{position}": operand for position, operand in enumerate(operands)}
    feeds = {
        name: numbers.standard_normal(shape).astype(np.float32)
        for name, shape in named.items()
        if isinstance(shape, list)
    }
    constants = {name: array for name, array in named.items() if name not in feeds}
    node = helper.make_node(operator, list(named), ["y"], **attributes)
    return model_of([node], feeds, opset, constants=constants), feeds


@pytest.mark.slow
def test_random_nodes_match_onnxruntime_or_are_refused():
    require_module("onnxruntime")
    counts, wrong = collections.Counter(), []
    for seed in SEEDS:
        made, feeds = random_model(seed)
        imported, (node,) = read(made), made.graph.node
        try:
            (expected,) = run_onnxruntime(made, feeds)
        except Exception:  # its errors have no common class
            counts["ONNX Runtime has no result"] += 1
            continue
        if imported.shapes.shape("y") not in (None, expected.shape):
            wrong.append(f"seed {seed}: shape {imported.shapes.shape('y')}, not {expected.shape}")
        elif not imported.fused and (reasons(imported) or expected.size != feeds["x0"].size):
            counts[f"refused: {reasons(imported)[node.op_type]}"] += 1
        elif np.allclose(run_kernels(imported, feeds)[0], expected, 1e-3, 1e-4, equal_nan=True):
            counts["right"] += 1
        else:
            wrong.append(f"seed {seed}: other values")
    print(*counts.most_common(), sep="\n")
    assert not wrong, "\n".join(wrong)
    assert counts["right"] > 0.6 * len(SEEDS)
