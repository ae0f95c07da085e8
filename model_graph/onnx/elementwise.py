"""Translates the ONNX operators that work element by element, on floats, integers and booleans.

Activations come from the table in `tensor_ir.ops.activations`. A boolean is an int8 here, and is 0 or 1.
"""

import math
import operator
from dataclasses import replace
from functools import partial, reduce

from model_graph import arithmetic as shared
from model_graph.nodes import UnsupportedError, Value
from model_graph.onnx.calls import Call
from model_graph.onnx.failures import MalformedError
from tensor_ir.ops import integers
from tensor_ir.ops.activations import ACTIVATIONS, Activation
from tensor_ir.ops.formulas import Formula, maximum, minimum
from tensor_ir.ops.integers import equal

_SELU_BEFORE_OPSET_6 = replace(ACTIVATIONS["selu"], parameters={"alpha": 1.6732, "gamma": 1.0507})


def of_floats(formula: Formula, c: Call) -> Value:
    """Applies a formula that has a program only for floats."""
    return c.net.map(formula, *_operands(c))


def arithmetic(formula: Formula, c: Call) -> Value:
    """Applies a formula that takes integers too, where it may overflow and then wraps around."""
    return shared.wrapping(c.net, c.output_dtype, formula, *_operands(c))


def exact(formula: Formula, c: Call) -> Value:
    """Applies a formula whose result always fits the output's dtype."""
    return _apply(c, formula, *_operands(c))


def test(condition: Formula, c: Call) -> Value:
    """Gives the booleans that say where a condition holds."""
    return shared.holds(c.net, condition, *_operands(c))


def _operands(c: Call) -> list[Value]:
    if "axis" in c.attributes:
        raise UnsupportedError("its axis broadcasts as opsets before 7 did")
    return c.inputs


def _apply(c: Call, formula: Formula, *operands: Value) -> Value:
    """Adds a node that has the dtype of the call's output."""
    return shared.exact(c.net, c.output_dtype, formula, *operands)


def is_infinite(c: Call) -> Value:
    signs = {"detect_negative": -math.inf, "detect_positive": math.inf}
    wanted = [value for name, value in signs.items() if c.attributes.flag(name, True)]
    if len(wanted) == 1:
        return test(lambda x: equal(x, wanted[0]), c)
    return test(lambda x: equal(abs(x), math.inf if wanted else -1), c)


def divide(c: Call) -> Value:
    """Adds a division, which for integers rounds towards zero."""
    if c.integer_dtype is None:
        return of_floats(operator.truediv, c)
    return _apply(c, lambda quotient: quotient, _quotient(c))


def remainder(c: Call) -> Value:
    """Adds Mod. With `fmod` the result has the sign of the dividend, and otherwise of the divisor."""
    if c.integer_dtype is None:
        raise UnsupportedError("it works on floats")
    result = _apply(c, lambda a, b, quotient: a - quotient * b, *c.inputs, _quotient(c))
    if c.attributes.flag("fmod"):
        return result
    return _apply(c, integers.floored_remainder, result, c.input(1))


def _quotient(c: Call) -> Value:
    a, b = _operands(c)
    quotient = c.net.number(0)
    for formula in (
        *[integers.closer_quotient] * integers.DIVISION_STEPS,
        integers.truncated_quotient,
    ):
        quotient = c.net.map(formula, a, b, quotient, dtype="int64")
    return quotient


def cast(c: Call) -> Value:
    """Adds Cast or CastLike. Floats are cut off to integers, and integers wrap around."""
    return shared.cast(c.net, c.x, c.dtypes[0], c.output_dtype)


def activation(entry: Activation, c: Call) -> Value:
    given = [c.get(name, default) for name, default in entry.parameters.items()]
    return c.net.activate(entry, c.x, given)


def selu(c: Call) -> Value:
    return activation(ACTIVATIONS["selu"] if c.opset >= 6 else _SELU_BEFORE_OPSET_6, c)


def prelu(c: Call) -> Value:
    """Adds a leaky ReLU whose slope is a tensor."""
    if c.opset < 7:
        raise UnsupportedError("it broadcasts as opsets before 7 did")
    return of_floats(ACTIVATIONS["leaky_relu"].formula, c)


def gelu(c: Call) -> Value:
    is_tanh = c.attributes.choice("approximate", "none", "tanh") == "tanh"
    return activation(ACTIVATIONS["gelu_tanh" if is_tanh else "gelu"], c)


def pairwise(formula: Formula, c: Call) -> Value:
    """Combines any number of inputs from left to right, with a node for each pair."""
    if len(c.inputs) == 1:
        return c.unchanged()
    return reduce(partial(_apply, c, formula), c.inputs[1:], c.x)


def mean(c: Call) -> Value:
    return c.net.map(lambda total: total / len(c.inputs), pairwise(operator.add, c))


def power(c: Call) -> Value:
    exponent = c.input(1).literal
    keeps_floats = "float" in c.x.dtype and c.x.shape == c.shapes[0]
    if exponent is None or not math.isfinite(exponent) or not keeps_floats:
        raise UnsupportedError("it is no power of floats by one constant")
    return c.net.map(lambda x: x**exponent, c.x)


def clip(c: Call) -> Value:
    """Adds a node for each bound that is given, as an attribute or in later opsets as an input."""
    x = c.x
    for position, name, formula in ((1, "min", maximum), (2, "max", minimum)):
        bound = c.net.number(c.get(name)) if name in c.attributes else c.optional(position)
        if bound:
            if bound.size != 1 or math.isnan(bound.literal or 0):
                raise MalformedError(f"its {name} is not one number")
            x = _apply(c, formula, x, bound)
    return c.unchanged() if x is c.x else x
