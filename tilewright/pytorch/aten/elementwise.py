"""Translates the ATen operators that work element by element, on floats, integers and booleans."""

import math
from functools import partial

import torch

from model_graph import arithmetic as shared
from model_graph.nodes import UnsupportedError, Value
from tensor_ir.ops.activations import ACTIVATIONS, Activation
from tensor_ir.ops.formulas import Formula, maximum, minimum, rsqrt, sigmoid, sqrt
from tilewright.pytorch.aten.calls import Call, held, promoted, rounded
from tilewright.pytorch.aten.moves import part
from tilewright_runtime.sizes import Size, most


def of_floats(formula: Formula, c: Call) -> Value:
    """Applies a formula that has a program only for floats."""
    return c.net.map(formula, c.x)


def exact(formula: Formula, others: tuple[str, ...], c: Call) -> Value:
    """Applies a formula whose result always fits, to the first argument and to the `others`."""
    return shared.exact(c.net, c.dtype, formula, c.x, *map(c.operand, others))


def arithmetic(formula: Formula, c: Call) -> Value:
    """Applies a formula of one or two operands that takes integers too, which may wrap around."""
    if c.given.get("alpha", 1) != 1 or c.given.get("rounding_mode"):
        raise UnsupportedError("it scales or rounds")
    if c.dtype == "bool":
        raise UnsupportedError("it is arithmetic on booleans")
    others = [c.operand("other")] if "other" in c.given else []
    return shared.wrapping(c.net, c.dtype, formula, c.x, *others)


def addition(formula: Formula, c: Call) -> Value:
    """Adds an addition or a subtraction.

    On a CPU, PyTorch narrows a number before it adds it, though not before it multiplies.
    """
    if c.device_type == "cpu" and not isinstance(c.given["other"], Value | Size):
        c = c._replace(given=c.given | {"other": c.narrowed("other")})
    return arithmetic(formula, c)


def logic(formula: Formula, c: Call) -> Value:
    """Applies a formula of one or two booleans."""
    if c.dtype != "bool":
        raise UnsupportedError("it works on the bits of integers")
    return exact(formula, ("other",) if "other" in c.given else (), c)


def comparison(condition: Formula, c: Call) -> Value:
    """Gives the booleans that say where a condition holds, in the dtype that both sides promote to."""

    def example(name: str) -> object:
        if name not in c.dtypes:
            return most(c.given[name])
        shape = [1] * len(c.given[name].shape)  # a tensor of rank 0 counts for less
        return torch.empty(shape, dtype=getattr(torch, c.dtypes[name]), device="cpu")

    def side(name: str) -> Value:
        given = c.given[name]
        if name in c.dtypes:
            return promoted(c.net, given, c.dtypes[name], dtype)
        if isinstance(given, Size):
            return c.size(given, dtype)
        return c.net.number(rounded(given, dtype) if "float" in dtype else held(given, dtype))

    dtype = str(torch.result_type(example("self"), example("other"))).removeprefix("torch.")
    return shared.holds(c.net, condition, side("self"), side("other"))


def cast(c: Call) -> Value:
    """Adds `_to_copy`, unless it may meet a float that its integers cannot hold."""
    source = c.dtypes["self"]
    if c.given["pin_memory"]:
        raise UnsupportedError("it pins its result")
    if "float" in source and c.integer_dtype and c.dtype != "bool":
        raise UnsupportedError("each processor has its own result for a float that is out of range")
    return shared.cast(c.net, c.x, source, c.dtype)


def activation(entry: Activation, c: Call) -> Value:
    """Adds an activation, unless the operator has an argument that the table's entry does not list."""
    for name in list(c.given)[1:]:
        if name not in entry.aten_parameters:
            raise UnsupportedError(f"its argument {name} has no program")
    return c.net.activate(entry, c.x, [c.given[name] for name in entry.aten_parameters])


def gelu(c: Call) -> Value:
    is_tanh = c.given["approximate"] == "tanh"
    return c.net.activate(ACTIVATIONS["gelu_tanh" if is_tanh else "gelu"], c.x)


def elu(c: Call) -> Value:
    """Adds `elu`, which with a scale is also `selu`."""
    if c.given["input_scale"] != 1:
        raise UnsupportedError("it scales its input")
    return c.net.activate(ACTIVATIONS["selu"], c.x, [c.given["alpha"], c.given["scale"]])


def glu(c: Call) -> Value:
    half = c.x.shape[c.axis()] // 2
    halves = part(c, slice(half)), part(c, slice(half, None))
    return c.net.map(lambda x, gate: x * sigmoid(gate), *halves)


def clamp(low: str, high: str, c: Call) -> Value:
    """Adds a node for each of the arguments `low` and `high` that is given."""
    x, apply = c.x, partial(shared.exact, c.net, c.dtype)
    for name, formula in ((low, maximum), (high, minimum)):
        if c.given.get(name) is not None:
            x = apply(formula, x, c.operand(name))
    return x


def power(c: Call) -> Value:
    if not isinstance(c.x, Value) or isinstance(c.given["exponent"], Value):
        raise UnsupportedError("its exponent is a tensor")
    if not math.isfinite(exponent := c.narrowed("exponent")):
        raise UnsupportedError("its exponent is not finite")
    # PyTorch takes these two as roots, which differ from powers at -inf and at -0.
    roots = {0.5: sqrt, -0.5: rsqrt}
    if exponent in roots and c.x.dtype == "float16":
        raise UnsupportedError("in float16 it is a root on some devices and a power on others")
    return c.net.map(roots.get(exponent, lambda x: x**exponent), c.x)
