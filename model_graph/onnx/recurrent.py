"""Translates LSTM, GRU and RNN, by unrolling them.

One product takes all inputs to their gates. Each step then gathers its rows of that, so that all steps
have the same kernels and share their packed weights. The two directions of a bidirectional layer take
their steps together: a state has the shape [directions, batch, width].
"""

import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from model_graph.builder import Network
from model_graph.nodes import UnsupportedError, Value
from model_graph.onnx import limits
from model_graph.onnx.calls import Call
from model_graph.onnx.failures import MalformedError
from tensor_ir.ops.formulas import sigmoid, tanh

_NODES_PER_STEP = 16  # no cell adds more
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_BIAS, _LENGTHS, _FIRST_STATE = 3, 4, 5  # the positions of these inputs

_States: TypeAlias = list[Value]  # the hidden state, and then any other


class _Weights(NamedTuple):
    """The weights and the bias that a layer applies to its hidden state in each step."""

    net: Network
    matrix: Value  # [directions, gates * width, width]
    bias: Value | None  # [directions, 1, gates * width]

    def applied(self, hidden: Value) -> Value:
        product = self.net.einsum(["dbh", "dgh"], "dbg", hidden, self.matrix)
        return self.net.scale_and_shift(product, None, self.bias)

    def gates(self, x: Value) -> list[Value]:
        """Splits the last dimension of `x` into its gates."""
        return _split(self.net, x, 2, self.matrix.shape[2])

    def of_each_gate(self) -> list["_Weights"]:
        matrices = _split(self.net, self.matrix, 1, self.matrix.shape[2])
        biases = self.gates(self.bias) if self.bias else [None] * len(matrices)
        return [_Weights(self.net, *own) for own in zip(matrices, biases, strict=True)]


# A cell gives the next states, from the input's part of each gate and the states so far.
_Cell: TypeAlias = Callable[[_Weights, Value, _States], _States]


def lstm(c: Call) -> list[Value]:
    c.attributes.choice("input_forget", 0)
    if any(c.given[_FIRST_STATE + 2 :]):
        raise UnsupportedError("it has peepholes")
    return _unrolled(c, _lstm_cell, ["sigmoid", "tanh", "tanh"], gates=4, states=2)


def gru(c: Call) -> list[Value]:
    cell = _gru_cell if c.get("linear_before_reset") else _gru_cell_that_resets_first
    return _unrolled(c, cell, ["sigmoid", "tanh"], gates=3, states=1)


def rnn(c: Call) -> list[Value]:
    return _unrolled(c, _plain_cell, ["tanh"], gates=1, states=1)


def _lstm_cell(weights: _Weights, x: Value, states: _States) -> _States:
    net, (hidden, memory) = weights.net, states
    i, o, f, g = weights.gates(net.map(operator.add, weights.applied(hidden), x))
    memory = net.map(lambda i, f, g, c: sigmoid(f) * c + sigmoid(i) * tanh(g), i, f, g, memory)
    return [net.map(lambda o, c: sigmoid(o) * tanh(c), o, memory), memory]


def _gru_cell(weights: _Weights, x: Value, states: _States) -> _States:
    net, (hidden,) = weights.net, states
    (x_update, x_reset, x_new), (update, reset, new) = map(
        weights.gates, (x, weights.applied(hidden))
    )
    new = net.map(lambda h, x, reset: h * sigmoid(x + reset), new, x_reset, reset)
    return [_blended(net, hidden, x_update, update, x_new, new)]


def _gru_cell_that_resets_first(weights: _Weights, x: Value, states: _States) -> _States:
    net, (hidden,) = weights.net, states
    (x_update, x_reset, x_new), (update, reset, new) = weights.gates(x), weights.of_each_gate()
    kept = net.map(
        lambda h, x, reset: h * sigmoid(x + reset), hidden, x_reset, reset.applied(hidden)
    )
    return [_blended(net, hidden, x_update, update.applied(hidden), x_new, new.applied(kept))]


def _blended(
    net: Network, hidden: Value, x_update: Value, update: Value, x_new: Value, new: Value
) -> Value:
    """Gives a GRU's next state. Each of its two gates is the sum of the input's part and the state's."""
    kept = net.map(lambda x, h: sigmoid(x + h), x_update, update)
    return net.map(lambda z, x, h, old: (1 - z) * tanh(x + h) + z * old, kept, x_new, new, hidden)


def _plain_cell(weights: _Weights, x: Value, states: _States) -> _States:
    return [weights.net.map(lambda h, x: tanh(h + x), weights.applied(states[0]), x)]


def _unrolled(c: Call, cell: _Cell, activations: list[str], gates: int, states: int) -> list[Value]:
    """Adds all steps of a layer, and gives the hidden state after each and then the last states."""
    net, is_reversed = c.net, _IS_REVERSED[c.attributes.choice("direction", *_IS_REVERSED)]
    directions = len(is_reversed)
    steps, batch, width = _sizes(c, directions, gates, states)
    _check_options(c, steps, activations * directions)

    x_bias = state_bias = None
    if bias := c.optional(_BIAS):
        x_bias, state_bias = _split(
            net, net.reshape(bias, [directions, 1, bias.shape[1]]), 2, gates * width
        )
    weights = _Weights(net, c.input(2), state_bias)
    inputs = net.scale_and_shift(net.einsum(["tbi", "dgi"], "tdbg", c.x, c.input(1)), None, x_bias)
    rows = net.reshape(inputs, [steps * directions, batch, gates * width])

    # The row that each direction reads in each step. The same places put the results in order again.
    forwards = net.places(steps * directions).reshape(steps, directions)
    places = np.where(is_reversed, forwards[::-1], forwards)
    zeros = net.repeat(net.number(0), [directions, batch, width])
    current, hidden = [c.optional(_FIRST_STATE + n) or zeros for n in range(states)], []
    for own in places:
        current = cell(weights, net.gather(rows, net.table(own), 0), current)
        hidden.append(current[0])
    return [net.take(net.concatenate(hidden, 0), places, 0), *current]


def _sizes(c: Call, directions: int, gates: int, states: int) -> tuple[int, int, int]:
    """Gives the steps, the batch and the width, after checking that all inputs agree with them."""
    c.attributes.choice("layout", 0)
    if len(c.x.shape) != 3 or len(c.input(2).shape) != 3:
        raise MalformedError("its input and its weights must have rank 3")
    (steps, batch, features), width = c.x.shape, c.input(2).shape[2]
    expected = {
        1: (directions, gates * width, features),
        2: (directions, gates * width, width),
        _BIAS: (directions, 2 * gates * width),
        **{_FIRST_STATE + n: (directions, batch, width) for n in range(states)},
    }
    for number, shape in expected.items():
        if (given := c.optional(number)) and given.shape != shape:
            raise MalformedError(f"input {number} should have the shape {list(shape)}")
    if c.get("hidden_size", width) != width:
        raise MalformedError("its hidden_size is not that of its weights")
    return steps, batch, width


def _check_options(c: Call, steps: int, activations: list[str]) -> None:
    named = [name.decode(errors="replace").lower() for name in c.get("activations", [])]
    if named and named != activations:
        raise UnsupportedError("its activations are not the usual ones")
    if any(length != steps for length in c.numbers("sequence_lens", _LENGTHS) or ()):
        raise UnsupportedError("its sequences differ in length")
    if len(c.net.nodes) + _NODES_PER_STEP * steps > limits.NODES:
        raise UnsupportedError(
            f"its {steps:,} steps take the model past the limit of {limits.NODES:,} nodes"
        )


def _split(net: Network, x: Value, axis: int, size: int) -> list[Value]:
    """Cuts `x` into parts of this size along `axis`."""
    whole, starts = list(map(range, x.shape)), range(0, x.shape[axis], size)
    return [net.slice(x, [*whole[:axis], range(n, n + size), *whole[axis + 1 :]]) for n in starts]
