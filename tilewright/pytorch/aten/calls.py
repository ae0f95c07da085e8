"""One ATen node, in the form in which the functions that translate it are given it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from model_graph import arithmetic
from model_graph.builder import Network
from model_graph.nodes import UnsupportedError, Value
from tensor_ir.ops.windows import Side
from tilewright_runtime.sizes import Size, span
from tilewright_runtime.tensors import INTEGER_RANGES

HALVES = ("float16", "bfloat16")


class Call(NamedTuple):
    """A call is one ATen node. Its dtypes have PyTorch's names, so a boolean one is "bool"."""

    net: Network
    target: Any  # the operator
    given: dict[str, Any]  # by the names in its schema, with values for tensors
    dtypes: dict[str, str]  # of the arguments that are one tensor each
    shape: tuple[int, ...]  # of its first output, as is `dtype`
    dtype: str
    device_type: str

    @property
    def x(self) -> Value:
        """Gives the first argument."""
        first: Value = next(iter(self.given.values()))
        return first

    @property
    def integer_dtype(self) -> str | None:
        """Gives the dtype that a kernel writes the result in, unless that is a float."""
        return None if "float" in self.dtype else arithmetic.kernel_dtype(self.dtype)

    def axis(self, name: str = "dim") -> int:
        """Gives an argument that names a dimension of the first one, counted from the front."""
        return int(self.given[name] % len(self.x.shape))

    def dimensions(self) -> list[int]:
        """Gives the dimensions that a reduction runs along. If none is named, they are all."""
        if not self.x.shape or "other" in self.given:
            raise UnsupportedError("it has nothing to reduce")
        named = self.given.get("dim")
        return [named] if isinstance(named, int) else list(named or range(len(self.x.shape)))

    def require_wide_floats(self) -> None:
        """Refuses all but float32 and float64, for an operator whose steps are stored in between."""
        if self.dtype not in ("float32", "float64"):
            raise UnsupportedError(f"its steps would be rounded to {self.dtype}")

    def operand(self, name: str) -> Value:
        """Gives an argument that may be a tensor or a number as a value."""
        value = self.given[name]
        if isinstance(value, Size):
            return self.size(value, self.dtype)
        return value if isinstance(value, Value) else self.net.number(held(value, self.dtype))

    def size(self, size: int, dtype: str) -> Value:
        """Gives a run-time size as a scalar."""
        self.require_exact(size, dtype)
        return self.net.size(size, dtype)

    @staticmethod
    def require_exact(size: int, dtype: str) -> None:
        """Refuses a size unless a program holds each of its values exactly in `dtype`."""
        if dtype not in ("int64", "int32", "float32"):
            raise UnsupportedError(f"it takes a size that varies as {dtype}")
        for end in span(size):
            held(end, "int32")

    def narrowed(self, name: str) -> float:
        """Gives a number argument, rounded to the dtype of the first operand if that has 16 bits."""
        return rounded(self.given[name], self.x.dtype if self.x.dtype in HALVES else "float64")

    def each(self, name: str, rank: int) -> list[int]:
        """Gives an argument of a window, such as its stride, as one number for each dimension."""
        default = 0 if name == "padding" else 1
        values = self.given.get(name) or default
        listed = list(values) if isinstance(values, Sequence) else [values]
        return listed * (rank // len(listed))

    def sides(self, window: Sequence[int]) -> list[Side]:
        """Gives how a window moves. Without a stride, as a pool may be, it moves by its own size."""
        rank = len(window)
        strides = self.each("stride", rank) if self.given["stride"] else window
        pads = self.each("padding", rank)
        return list(map(Side, window, strides, self.each("dilation", rank), pads, pads))


def rounded(number: float, dtype: str) -> float:
    """Rounds a number to a dtype of floats."""
    return float(torch.tensor(number, dtype=getattr(torch, dtype), device="cpu"))


def held(number: float, dtype: str) -> float:
    """Gives a number back, unless `dtype` is of integers and a program could not use it as one."""
    if "float" not in dtype:
        least, greatest = (0, 1) if dtype == "bool" else INTEGER_RANGES[dtype]
        is_exact = abs(number) <= arithmetic.EXACT_WHOLE_NUMBERS and number == int(number)
        if not (is_exact and least <= number <= greatest):
            raise UnsupportedError(f"it takes the number {number} as {dtype}")
    return number


def promoted(net: Network, x: Value, source: str, target: str) -> Value:
    """Converts an operand to the dtype that its operator computes in, as PyTorch first does."""
    if source == target or (source in HALVES and target == "float32"):  # kernels widen as they read
        return x
    if "float" in source or target in (*HALVES, "float64"):
        raise UnsupportedError(f"it converts {source} to {target}")
    return arithmetic.cast(net, x, source, target)
