"""The operators on integers, masks and places, in the cases that ONNX's own node tests leave out."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from model_graph.nodes import Kind
from tests.model_graph.onnx_models import (
    model,
    model_of,
    read,
    read_for_cpus,
    reasons,
    run_kernels,
    run_onnxruntime,
)

RNG = np.random.default_rng(0)
EDGES = [0, 1, -1, 7, -7, 200, 2**24 + 1, 2**31 - 1, 2**31 + 77, -(2**40) - 3, 2**63 - 1, -(2**63)]


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def ours(operator, inputs, constants=None, opset=19, **attributes):
    """The result of one node, whose inputs are `inputs` and then `constants`."""
    node = helper.make_node(operator, [*inputs, *(constants or {})], ["y"], **attributes)
    imported = read_for_cpus(model_of([node], inputs, opset, constants=constants))
    assert not reasons(imported)
    return run_kernels(imported, inputs)[0]


def agreeing(made, **feeds):
    """The import of a model, after its kernels have given ONNX Runtime's results."""
    imported = read_for_cpus(made)
    assert not reasons(imported)
    for found, expected in zip(
        run_kernels(imported, feeds), run_onnxruntime(made, feeds), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    return imported


@pytest.mark.parametrize("dtype", ["int32", "int16", "uint8", "bool"])
def test_a_cast_between_integers_keeps_the_low_bits(dtype):
    x = np.concatenate([EDGES, RNG.integers(-(2**63), 2**63, 200)])
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    assert np.array_equal(ours("Cast", {"x": x}, to=to), x.astype(dtype))


def test_a_cast_of_floats_to_integers_cuts_the_fraction_off():
    x = np.array([-2.7, -0.5, 0.5, 1.5, 2.7, 3e9], np.float32)
    assert ours("Cast", {"x": x}, to=TensorProto.INT64).tolist() == [-2, 0, 0, 1, 2, 3_000_000_000]


def test_a_cast_to_float64_loses_nothing():
    x = np.array([2**24 + 1, -(2**50) - 1])
    assert ours("Cast", {"x": x}, to=TensorProto.DOUBLE).tolist() == x.tolist()


def test_integers_divide_exactly_at_any_size():
    drawn = RNG.integers(-(2**63), 2**63, (2, 2000)) >> RNG.integers(0, 63, (2, 2000))
    pairs = [(a, b) for a in EDGES for b in EDGES] + drawn.T.tolist()
    pairs = [(a, b) for a, b in pairs if b and (a, b) != (-(2**63), -1)]
    inputs = dict(zip("ab", np.array(pairs).T.copy(), strict=True))
    quotients = [abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) for a, b in pairs]
    assert ours("Div", inputs).tolist() == quotients
    assert ours("Mod", inputs).tolist() == [a % b for a, b in pairs]


def test_narrow_integers_wrap_around():
    x = np.array([100, -100, 127, -128], np.int8)
    assert np.array_equal(ours("Mul", {"a": x, "b": x[::-1].copy()}), x * x[::-1])


def test_a_large_integer_constant_stays_exact():
    found = ours("Add", {"x": np.array([1, 2])}, {"large": np.array(2**60 + 1)})
    assert found.tolist() == [2**60 + 2, 2**60 + 3]


def test_many_parts_are_concatenated_and_empty_ones_left_out():
    parts = {f"x{n}": floats(2, n % 4, 3) for n in range(14)}
    assert np.array_equal(ours("Concat", parts, axis=-2), np.concatenate([*parts.values()], 1))


def test_a_long_prefix_sum_is_taken_in_blocks():
    x = RNG.integers(-(2**40), 2**40, (2, 700))
    found = ours("CumSum", {"x": x}, {"axis": np.array(1)}, exclusive=1, reverse=1)
    assert np.array_equal(found, np.cumsum(x[:, ::-1], 1)[:, ::-1] - x)


@pytest.mark.parametrize(
    "places", [-1, [4, 2, 0], [[0, 1], [2, 3]], [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]]
)
def test_a_gather_of_evenly_spaced_constants_is_a_view(places):
    made = model("g (float[3,5] x) => (float[] y) { y = Gather<axis=1>(x, i) }", i=np.array(places))
    made.graph.output[0].ClearField("type")
    assert agreeing(made, x=floats(3, 5)).values["y"].producer.kind is Kind.VIEW


def test_a_known_index_outside_its_table_is_refused():
    made = model("g (float[3] x) => (float y) { y = Gather(x, i) }", i=np.array(3))
    assert reasons(read(made)) == {
        "Gather": "it is malformed: one of its indices lies outside its input"
    }


def test_the_mask_of_a_text_model_is_computed_from_integers():
    text = """g (int64[2,6] tokens, float[2,6] x) => (float[2,6] y, bool[2,6] kept) {
        is_padding = Equal(tokens, zero)
        kept = Not(is_padding)
        ones = Cast<to=6>(kept)
        places = CumSum(ones, axis)
        weights = Cast<to=1>(places)
        y = Where(kept, weights, x)
    }"""
    made = model(text, zero=np.array(0), axis=np.array(1))
    agreeing(made, tokens=RNG.integers(0, 3, (2, 6)), x=floats(2, 6))
    assert reasons(read(made)) == {"Equal": "it works on int64"}  # a batch may be tuned for a GPU


@pytest.mark.parametrize(
    ("pads", "fill", "kernels"),
    [
        ([0, 0, 0, 2, 0, 0, 1, 1], 0, 1),
        ([0, 0, 1, 1, 0, 0, 1, 1], 3, 2),
        ([0, 0, -1, 1, 0, 0, 1, 1], 0, 2),
    ],
)
def test_only_a_pad_with_zeros_is_folded_into_its_convolution(pads, fill, kernels):
    text = """g (float[1,2,6,7] x) => (float[1,3,H,W] y) {
        padded = Pad(x, pads, fill)
        y = Conv<strides=[2,2], pads=[1,0,0,1]>(padded, w)
    }"""
    made = model(text, pads=np.array(pads), fill=np.float32(fill), w=floats(3, 2, 3, 3))
    assert len(agreeing(made, x=floats(1, 2, 6, 7)).fused) == kernels


def test_transposes_that_cancel_need_no_kernel():
    text = """g (float[1,2,9] x) => (float[1,2,7] y) {
        a = Transpose<perm=[2,0,1]>(x)
        b = Transpose<perm=[0,2,1]>(a)
        c = Transpose<perm=[2,1,0]>(b)
        y = MaxPool<kernel_shape=[3]>(c)
    }"""
    assert len(agreeing(model(text), x=floats(1, 2, 9)).fused) == 1


def test_a_table_that_is_computed_is_stored_before_it_is_indexed():
    text = """g (float[5,3] x, int64[2,2] i) => (float[3,2,2] y) {
        r = Relu(x)
        t = Transpose(r)
        next = Add(i, one)
        y = Gather<axis=1>(t, next)
    }"""
    agreeing(model(text, one=np.array(1)), x=floats(5, 3), i=np.array([[3, -3], [0, -1]]))


@pytest.mark.parametrize("is_known", [False, True])
def test_points_are_gathered_within_their_batch(is_known):
    x, points = floats(2, 3, 4, 5), RNG.integers(-3, 3, (2, 6, 2))
    inputs, constants = ({"x": x}, {"i": points}) if is_known else ({"x": x, "i": points}, {})
    expected = x[np.arange(2)[:, None], points[..., 0], points[..., 1]]
    assert np.array_equal(ours("GatherND", inputs, constants, batch_dims=1), expected)


@pytest.mark.parametrize(
    ("mode", "transformation"),
    [("nearest", "asymmetric"), ("linear", "pytorch_half_pixel"), ("cubic", "align_corners")],
)
def test_a_resize_agrees_with_onnx_runtime(mode, transformation):
    text = f"""g (float[1,2,5,7] x) => (float[1,2,10,4] y) {{
        y = Resize<mode="{mode}", coordinate_transformation_mode="{transformation}">(x, none, none, sizes)
    }}"""
    made = model(text, 11, none=np.zeros(0, np.float32), sizes=np.array([1, 2, 10, 4]))
    agreeing(made, x=floats(1, 2, 5, 7))


def test_a_resize_to_a_huge_side_is_refused_before_its_table_is_built():
    text = "g (float[4] x) => (float[N] y) { y = Resize(x, , , sizes) }"
    assert (
        "tables of places past the limit"
        in reasons(read(model(text, sizes=np.array([2**40]))))["Resize"]
    )


def test_attention_is_one_kernel_although_it_makes_its_own_mask():
    text = """g (float[2,4,3] q, float[2,3,4] k, float[2,4,3] v, bool[4,4] sees) => (float[2,4,3] y) {
        scores = MatMul(q, k)
        mask = Where(sees, zero, hidden)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        is_blind = IsNaN(weights)
        safe = Where(is_blind, zero, weights)
        y = MatMul(safe, v)
    }"""
    made = model(text, zero=np.float32(0), hidden=np.float32(-np.inf))
    feeds = {"q": floats(2, 4, 3), "k": floats(2, 3, 4), "v": floats(2, 4, 3)}
    assert len(agreeing(made, **feeds, sees=np.tri(4, k=-1, dtype=bool)).fused) == 1


def test_a_pad_of_nothing_is_its_input():
    text = "g (float[2,3] x) => (float[2,3] y) { r = Relu(x) \n y = Pad(r, pads) }"
    imported = agreeing(model(text, pads=np.zeros(4, np.int64)), x=floats(2, 3))
    assert imported.values["y"] is imported.values["r"]
