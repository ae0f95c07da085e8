"""The records that say which operator a node is, for the passes that look for one.

Grouping needs only a node's kind. A node that no pass looks for has no definition.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensor_ir.ops.contractions import Contraction
from tensor_ir.ops.formulas import Formula
from tensor_ir.ops.windows import Side

if TYPE_CHECKING:
    from model_graph.nodes import Value
    from model_graph.slices import Run


class Elementwise(NamedTuple):
    """A formula that is applied element by element, with a value for each of its arguments."""

    formula: Formula
    arguments: Sequence[Value]


class Softmax(NamedTuple):
    """The last node of a softmax, which divides the exponentials of the scores by their total."""

    scores: Value
    dimensions: Sequence[int]  # counted from the front


class BatchNorm(NamedTuple):
    """The last node of a batch norm for inference."""

    x: Value
    terms: tuple[Value, Value, Value, Value]  # the scale, the shift, the mean and the variance
    epsilon: float


class Convolution(NamedTuple):
    """A convolution of the node's first operand by its second."""

    sides: Sequence[Side]
    groups: int
    is_transposed: bool = False


class Padding(NamedTuple):
    """The operand at the place `before` in a tensor of `fill`."""

    before: Sequence[int]
    fill: float


class Concatenation(NamedTuple):
    """The operands, one after another along a dimension."""

    is_in_blocks: bool  # then it never reads an operand past its ends


class Slicing(NamedTuple):
    """The elements of the operand that `ranges` list for each dimension."""

    ranges: Sequence[Run]


class Transposition(NamedTuple):
    """A view whose dimension `n` is the dimension `order[n]` of the operand."""

    order: Sequence[int]

    @property
    def inverse(self) -> list[int]:
        """The order of the transpose that undoes this one."""
        return [self.order.index(dimension) for dimension in range(len(self.order))]


Definition: TypeAlias = (
    BatchNorm
    | Concatenation
    | Contraction
    | Convolution
    | Elementwise
    | Padding
    | Slicing
    | Softmax
    | Transposition
)
