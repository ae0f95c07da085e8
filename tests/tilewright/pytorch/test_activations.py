"""Each entry of the table of activations works as a named op, and from the front ends that it names."""

import numpy as np
import pytest
from onnx import helper
from scipy.special import erf, expit

import tilewright as tw
from tensor_ir.ops.activations import ACTIVATIONS
from tests.building import kernel_for
from tests.model_graph.onnx_models import model_of, read, run_kernels

X = np.linspace(-7, 7, 29, dtype=np.float32)
# What each activation computes. Parameters have their defaults, and the names that the table gives.
DEFINITIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + erf(x / np.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * expit(x),
    "swish": lambda x, alpha=1: x * expit(alpha * x),
    "sigmoid": expit,
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "scaled_hard_sigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "leaky_relu": lambda x, alpha=0.01: np.maximum(x, 0) + alpha * np.minimum(x, 0),
    "elu": lambda x, alpha=1: np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0)),
    "selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * DEFINITIONS["elu"](x, alpha),
    "celu": lambda x, alpha=1: np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0),
}


def other_parameters(name):
    """Values for all its parameters that are not the defaults."""
    return {key: 0.75 + number for number, key in enumerate(ACTIVATIONS[name].parameters)}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_named_op_ends_in_it(name):
    kernel = kernel_for({"op": "dense", "m": 1, "n": len(X), "k": 1, "activation": name})
    found = kernel(np.ones((1, 1), np.float32), X[None], np.zeros_like(X))
    assert_close(found[0], DEFINITIONS[name](X))


@pytest.mark.parametrize("name", [name for name, entry in ACTIVATIONS.items() if entry.onnx])
def test_onnx_reads_it(name):
    node = helper.make_node(ACTIVATIONS[name].onnx, ["x"], ["y"], **other_parameters(name))
    (found,) = run_kernels(read(model_of([node], {"x": X}, opset=24)), {"x": X})
    assert_close(found, DEFINITIONS[name](X, **other_parameters(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, entry in ACTIVATIONS.items() if entry.aten])
def test_pytorch_replaces_it(name, torch):
    operator, given = getattr(torch.ops.aten, ACTIVATIONS[name].aten), other_parameters(name)
    fast = torch.compile(lambda x: operator(x, *given.values()), backend="tilewright")
    fast(torch.from_numpy(X))  # the first call is eager's
    assert [row.reason for row in tw.torch_reports()[-1].rows] == [None]
    assert_close(fast(torch.from_numpy(X)), DEFINITIONS[name](X, **given))
