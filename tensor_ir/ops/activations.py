"""The one table of activations.

An entry is all that a new activation needs. Named ops accept its key as `activation`, and the ONNX
and PyTorch readers translate the operators that it names.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensor_ir.expression import Expr
from tensor_ir.ops.formulas import (
    Formula,
    erf,
    exp,
    less,
    log,
    minimum,
    relu,
    sigmoid,
    sqrt,
    tanh,
    where,
)

_ROOT_OF_2_OVER_PI = 0.7978845608028654


@dataclass(frozen=True)
class Activation:
    """An activation is a formula of an element `x` and then of its `parameters`, if it has any."""

    formula: Formula
    # By the names of ONNX's attributes, with their defaults. Named ops always use the defaults.
    parameters: Mapping[str, float] = field(default_factory=dict)
    onnx: str | None = None  # the ONNX operator that computes it
    aten: str | None = None  # PyTorch's ATen operator that computes it
    aten_parameters: tuple[str, ...] = ()  # that operator's names for `parameters`, in their order


def _gelu(x: Expr) -> Expr:
    return 0.5 * x * (1 + erf(x / sqrt(2)))


def _gelu_tanh(x: Expr) -> Expr:
    return 0.5 * x * (1 + tanh(_ROOT_OF_2_OVER_PI * (x + 0.044715 * x**3)))


def _softplus(x: Expr) -> Expr:
    """Gives `log(1 + exp(x))` in a form whose exponential cannot overflow."""
    return relu(x) + log(1 + exp(-abs(x)))


def _elu(x: Expr, alpha: Expr) -> Expr:
    return where(less(x, 0), alpha * (exp(x) - 1), x)


def _clipped_to_6(x: Expr) -> Expr:
    return minimum(relu(x + 3), 6)


ACTIVATIONS = {
    "relu": Activation(relu, onnx="Relu", aten="relu"),
    # ONNX and PyTorch have one operator for these two, and each reader chooses by its `approximate`.
    "gelu": Activation(_gelu),
    "gelu_tanh": Activation(_gelu_tanh),
    "silu": Activation(lambda x: x * sigmoid(x), aten="silu"),
    "swish": Activation(lambda x, alpha: x * sigmoid(alpha * x), {"alpha": 1.0}, onnx="Swish"),
    "sigmoid": Activation(sigmoid, onnx="Sigmoid", aten="sigmoid"),
    "tanh": Activation(tanh, onnx="Tanh", aten="tanh"),
    "softplus": Activation(_softplus, onnx="Softplus"),
    "softsign": Activation(lambda x: x / (1 + abs(x)), onnx="Softsign"),
    "mish": Activation(lambda x: x * tanh(_softplus(x)), onnx="Mish", aten="mish"),
    "hard_swish": Activation(
        lambda x: x * _clipped_to_6(x) / 6, onnx="HardSwish", aten="hardswish"
    ),
    "hard_sigmoid": Activation(lambda x: _clipped_to_6(x) / 6, aten="hardsigmoid"),
    "scaled_hard_sigmoid": Activation(
        lambda x, alpha, beta: minimum(relu(alpha * x + beta), 1),
        {"alpha": 0.2, "beta": 0.5},
        onnx="HardSigmoid",
    ),
    "leaky_relu": Activation(
        lambda x, alpha: where(less(x, 0), x * alpha, x),
        {"alpha": 0.01},
        onnx="LeakyRelu",
        aten="leaky_relu",
        aten_parameters=("negative_slope",),
    ),
    "elu": Activation(_elu, {"alpha": 1.0}, onnx="Elu"),
    "selu": Activation(
        lambda x, alpha, gamma: gamma * _elu(x, alpha),
        {"alpha": 1.67326319, "gamma": 1.05070102},
        onnx="Selu",
    ),
    "celu": Activation(
        lambda x, alpha: where(less(x, 0), alpha * (exp(x / alpha) - 1), x),
        {"alpha": 1.0},
        onnx="Celu",
        aten="celu",
        aten_parameters=("alpha",),
    ),
}
