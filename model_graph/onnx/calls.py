"""`Call`, which is all that the translation of one ONNX node is given."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from model_graph.arithmetic import kernel_dtype
from model_graph.builder import Network
from model_graph.nodes import UnsupportedError, Value
from model_graph.onnx.attributes import Attributes
from model_graph.onnx.failures import MalformedError
from tilewright_runtime.tensors import INTEGERS


class Call(NamedTuple):
    """A call is one node that its schema accepts, with all that is known about it."""

    net: Network
    opset: int
    given: Sequence[Value | None]  # its inputs, with None for one that is left out
    known: Sequence[Any]  # each input's array, or None
    attributes: Attributes
    shapes: Sequence[tuple[int, ...]]  # of the outputs that it names
    dtypes: Sequence[str]  # of its inputs in the model, where a bool is not yet an int8
    output_dtype: str  # of its first output, likewise
    # Gives an input's array if that is known or stored in the file itself, however large; else None.
    elements: Callable[[int], Any]

    @property
    def integer_dtype(self) -> str | None:
        """Gives the dtype that a kernel writes the output in, if that is one of integers."""
        dtype = kernel_dtype(self.output_dtype)
        return dtype if dtype in INTEGERS else None

    def unchanged(self) -> Value:
        """Gives the first input's elements, in the shape that has been inferred for the output."""
        if math.prod(self.shapes[0]) != self.x.size:
            raise MalformedError("its output has another number of elements than its input")
        return self.net.reshape(self.x, self.shapes[0])

    @property
    def x(self) -> Value:
        """Gives the first input."""
        return self.input(0)

    @property
    def inputs(self) -> list[Value]:
        return [self.input(number) for number in range(len(self.given))]

    def optional(self, number: int) -> Value | None:
        return self.given[number] if number < len(self.given) else None

    def input(self, number: int) -> Value:
        if (value := self.optional(number)) is None:
            raise MalformedError(f"input {number} is missing")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        """Gives an attribute, and marks it as honoured."""
        return self.attributes.get(name, default)

    def numbers(self, name: str, position: int) -> list[Any] | None:
        """Gives the numbers of an attribute that later opsets have made the input at `position`."""
        if self.optional(position) is None:
            value = self.get(name)
            return value if value is None or isinstance(value, list) else [value]
        if self.known[position] is None:
            raise UnsupportedError(f"its {name} is not known in advance")
        return list(self.known[position].ravel().tolist())

    def dimensions(self, name: str, axes: Iterable[int]) -> list[int]:
        """Gives axes of the first input as counted from its front. `name` is for the error."""
        rank, listed = len(self.x.shape), list(axes)
        if not all(-rank <= axis < rank for axis in listed):
            raise MalformedError(f"its {name} lies outside its input's rank of {rank}")
        return [axis % rank for axis in listed]

    def distinct_dimensions(self, name: str, axes: Iterable[int]) -> list[int]:
        dimensions = self.dimensions(name, axes)
        if len(set(dimensions)) < len(dimensions):
            raise MalformedError(f"its {name} names a dimension twice")
        return dimensions

    def axis(self, default: int) -> int:
        """Gives the dimension that the attribute `axis` names."""
        return self.dimensions("axis", [self.get("axis", default)])[0]

    def per_channel(self, number: int, channels: int) -> Value:
        """Gives an input that must have one number for each channel."""
        if self.input(number).shape != (channels,):
            raise MalformedError(f"input {number} needs one number for each of {channels} channels")
        return self.input(number)
