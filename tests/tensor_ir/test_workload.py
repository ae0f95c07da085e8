import itertools

import numpy as np
import pytest

from tensor_ir.errors import WorkloadError
from tensor_ir.workload import Workload
from tests.building import kernel_for, matmul, program, random_inputs

CONV = {"op": "conv2d", "c": 4, "h": 9, "w": 8, "k": 6, "r": 3, "s": 2}


def key(description):
    return Workload.parse(description).key


def test_names_spacing_and_declaration_order_do_not_change_the_key():
    renamed = program("  result[ row,col ]=sum[z]( L[row,z]*R[z,col] )  # note", R=[5, 4], L=[3, 5])
    assert renamed.key == key(matmul(3, 4, 5, name="other")) == key(renamed.to_json())
    first = program("p[i] = X[i] + 1", "q[i] = X[i] * 2", "Y = sum[a,b](p[a] * q[b])", X=[3])
    second = program("u[n] = X[n] * 2", "v[n] = X[n] + 1", "Y = sum[b,a](v[a] * u[b])", X=[3])
    assert first.key == second.key


def test_what_changes_the_computation_changes_the_key():
    changes = [
        {},
        {"k": 6},
        {"dtype": "float64"},
        {"constants": ["B"]},
        {"trans_b": True},
        {"numerics": {"rewrites": False}},
    ]
    assert len({key(matmul(5, 5, 5) | change) for change in changes}) == len(changes)


def test_keys_are_stable_across_releases():
    workload = Workload.parse(matmul(3, 4, 5))
    assert (workload.key, workload.family_key) == (
        "c9c16388630bff98aca75ab79f342e9d",
        "006dc5afa38d7b896c3c87867aa67c8a",
    )


def test_a_family_is_one_computation_at_any_size():
    def family(description):
        return Workload.parse(description).family_key

    assert (
        family(matmul(3, 4, 5)) == family(matmul(64, 1, 9)) != family(matmul(3, 4, 5, trans_a=True))
    )


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ([], "an object with an op or a program"),
        ({}, "either an op"),
        ({"op": "matmul", "program": "x = 1"}, "either an op"),
        ({"op": "matmull"}, "did you mean matmul?"),
        ({"op": ["matmul"]}, "unknown op"),
        ({"op": "matmul", "m": 1}, "matmul needs n, k"),
        (matmul(1, 1, 1, transa=True), "did you mean trans_a?"),
        (matmul(0, 1, 1), "m must be from 1"),
        (matmul(1, -4, 1), "n must be from 1"),
        (matmul(1, 1, 2.5), "k must be a whole number"),
        (matmul(True, 1, 1), "m must be a whole number"),
        (matmul("8", 1, 1), "m must be a whole number"),
        (matmul(float("nan"), 1, 1), "m must be a whole number"),
        (matmul(10**5000, 1, 1), "m must be from 1"),
        (matmul(10**9, 1, 10**9), "the limit is 2**40"),
        (matmul(1, 1, 1, trans_a="no"), "true or false"),
        (matmul(1, 1, 1, dtype="complex64"), "known: float32, float64"),
        (matmul(1, 1, 1, constants=["W"]), "unknown constant 'W'"),
        (matmul(1, 1, 1, numerics={"fast": True}), "no parameter 'fast'"),
        (matmul(1, 1, 1, name="a\nb"), "name must be one line"),
        (CONV | {"groups": 3}, "must divide"),
        (CONV | {"r": 12}, "the filter covers 12"),
        (CONV | {"pad": [1, 2, 3]}, "1, 2 or 4 values"),
        (CONV | {"stride": 0}, "stride must be from 1"),
        (CONV | {"layout": "chwn"}, "known: nchw, nhwc"),
        (CONV | {"activation": "rellu"}, "did you mean relu?"),
        ({"op": "einsum", "equation": "i...->i", "sizes": {}}, "letters, commas"),
        ({"op": "einsum", "equation": "ij->k", "sizes": {}}, "k must appear in an operand"),
        ({"op": "einsum", "equation": "ij->i", "sizes": {"i": 2}}, "sizes needs j"),
        ({"program": "Y = x", "input": {}}, "did you mean inputs?"),
        ({"program": "Y = x", "inputs": [1]}, "inputs must map"),
        ({"program": "Y = x", "inputs": {"x": 3}}, "the shape of x must be a list"),
        ({"program": "Y = x", "inputs": {"x y": []}}, "must be an identifier"),
        ({"program": "Y = out", "inputs": {"out": []}}, "cannot be called out"),
        ({"program": "Y = x", "inputs": {"x": [1] * 17}}, "rank 17"),
        ({"program": "Y = 1", "outputs": ["Z"]}, "unknown output 'Z'"),
        ({"program": "Y = 1", "outputs": []}, "at least one stage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(description, cause):
    with pytest.raises(WorkloadError) as caught:
        Workload.parse(description)
    assert cause in str(caught.value)


def test_whole_floats_and_numpy_values_are_accepted():
    assert key(matmul(4.0, np.int64(4), 4, dtype=np.float32)) == key(matmul(4, 4, 4))


def assert_computes(description, expected):
    inputs = random_inputs(description)
    np.testing.assert_allclose(
        kernel_for(description)(*inputs), expected(*inputs), rtol=1e-4, atol=1e-4
    )


def test_matmul():
    assert_computes(matmul(5, 7, 3), np.matmul)
    assert_computes(matmul(5, 7, 3, batch=2, trans_a=True, trans_b=True), lambda a, b: a.mT @ b.mT)


def test_dense():
    description = {"op": "dense", "m": 3, "n": 9, "k": 4, "activation": "silu"}
    assert_computes(description, lambda x, w, bias: (x @ w + bias) / (1 + np.exp(-(x @ w + bias))))


@pytest.mark.parametrize(
    "equation", ["ij,jk", "ii->", "bij,bjk,k->ib", "iA,->Ai", "ij->ji", "i,j->ij"]
)
def test_einsum(equation):
    sizes = {letter: 2 + ord(letter) % 5 for letter in equation if letter.isalpha()}
    assert_computes(
        {"op": "einsum", "equation": equation, "sizes": sizes}, lambda *x: np.einsum(equation, *x)
    )


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_conv2d(layout):
    def convolve(x, w, bias):
        x = np.pad(
            x if layout == "nchw" else x.transpose(0, 3, 1, 2), [(0, 0), (0, 0), (1, 2), (0, 3)]
        )
        y = np.zeros((2, 6, 5, 9))
        for f, row, column in itertools.product(range(6), range(5), range(9)):
            window = x[:, f // 3 * 2 :][:, :2, 2 * row : 2 * row + 3, column : column + 3 : 2]
            y[:, f, row, column] = np.maximum((window * w[f]).sum((1, 2, 3)) + bias[f], 0)
        return y if layout == "nchw" else y.transpose(0, 2, 3, 1)

    options = {
        "n": 2,
        "groups": 2,
        "stride": [2, 1],
        "dilation": [1, 2],
        "pad": [1, 0, 2, 3],
        "bias": True,
    }
    assert_computes(CONV | options | {"activation": "relu", "layout": layout}, convolve)
