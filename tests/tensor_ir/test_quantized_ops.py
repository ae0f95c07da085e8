"""The quantized ops and `nibble`, against NumPy's arithmetic on the real numbers that they stand for."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from measure.numpy_form import run_in_numpy
from tests.codegen.test_instructions import conv, dense, extreme_inputs, typed


def evaluated(work):
    """Gives a workload's inputs by name, and its result."""
    workload = tw.Workload.parse(work)
    inputs = extreme_inputs(workload.program, 0)
    named = {workload.labels.tensor(name): array for name, array in inputs.items()}
    if "y_scale" in named:
        named["y_scale"][...] = 400
    return {name: x.astype(float) for name, x in named.items()}, run_in_numpy(
        workload.program, inputs
    )[0]


def test_a_dense_layer_of_4_bit_blocks():
    a, found = evaluated(dense(3, 5, 32, w_dtype="int4", scales=8, zero_points=True))
    nibbles = np.stack([a["W"] % 16, a["W"] // 16], axis=-1).reshape(5, 4, 8)
    weights = ((nibbles - a["w_zero"][..., None]) * a["w_scale"][..., None]).reshape(5, 32)
    expected = (a["X"] - a["x_zero"]) * a["x_scale"] @ weights.T + a["bias"]
    np.testing.assert_allclose(found, expected, atol=1e-6 * np.abs(expected).max())


def test_a_convolution_pads_with_real_zeros_and_requantizes():
    a, found = evaluated(
        conv(4, 6, 3, pad=1, y_dtype="uint8", activation="relu", reduce_range=True)
    )
    image = np.pad((a["X"][0] - a["x_zero"]) * a["x_scale"], [(0, 0), (1, 1), (1, 1)])
    filters = a["W"].clip(-64, 64) * a["w_scale"].reshape(-1, 1, 1, 1)
    real = np.einsum("cyxrs,fcrs->fyx", sliding_window_view(image, (3, 3), (1, 2)), filters)
    real = np.maximum(real + a["bias"][:, None, None], 0)
    np.testing.assert_array_equal(found[0], np.clip(np.rint(real / 400) + a["y_zero"], 0, 255))


def test_a_nibbles_place_counts_modulo_8():
    kernel = tw.lookup(typed("Y[i:10] = nibble(X, i - 1)", X=("int32",)))
    assert kernel(np.array(0x76543210, np.int32)).tolist() == [7, 0, 1, 2, 3, 4, 5, 6, 7, 0]


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (typed("Y[i] = nibble(X[i], 0)", X=("float32", 4)), "declare the packed weights as uint8"),
        (dense(1, 8, 64, scales=7), "a block that divides k=64, not 7"),
        (dense(1, 8, 63, w_dtype="int4"), "k cannot be 63"),
        (dense(1, 8, 64, w_dtype="uint8", reduce_range=True), "is for int8 weights"),
        (dense(1, 8, 4096, x_dtype="int16"), "4,096 products of int16 and int8 could overflow"),
        (conv(4000, 8, 3), "36,000 products of uint8 and int8 could overflow"),
        (conv(8, 8, 3, scales=4), "scales"),
    ],
)
def test_a_wrong_layer_names_its_cause(work, message):
    with pytest.raises(tw.WorkloadError, match=message):
        tw.Workload.parse(work)
