"""Writes a group of nodes as a program."""

import functools
import math
from collections import Counter
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from model_graph.grouping import Group
from model_graph.nodes import VIEWS, At, Kind, Node, Value
from tensor_ir.errors import WorkloadError
from tensor_ir.index import Index
from tensor_ir.workload import Workload
from tilewright_runtime.tensors import Tensor

T = TypeVar("T")

# Each reshape writes its whole index into every dimension of its source, so indices can double with
# each one. A node that is read at indices past these sizes gets a stage, where they start afresh.
_MAX_INLINED_TERMS = 128
_MAX_INLINED_NESTING = 12
# Of nodes written inside one another. Grouping stays below it, except along a chain of constants.
_MAX_DEPTH = 128


class Fused(NamedTuple):
    workload: Workload
    inputs: list[Value]  # in the workload's order
    outputs: list[Value]
    origins: list[Hashable]  # the framework's operators that it does the work of


def channels_last(items: Sequence[T]) -> list[T]:
    return [items[0], *items[2:], items[1]]


def write_group(group: Group, name: str, turned: Container[Value] = ()) -> Fused:
    """The `turned` values lie in memory with their channels last.

    Raises WorkloadError if the program is past one of the language's limits.
    """
    writer = _Writer(group, turned)
    outputs = tuple((writer.stage(value), value.dtype) for value in group.outputs)
    inputs = tuple(
        Tensor(key, tuple(writer.laid_out(value, value.shape)), value.dtype, value.is_constant)
        for value, key in writer.inputs.items()
    )
    workload = replace(_parsed(tuple(writer.lines), inputs, outputs), name=name)
    origins = list(dict.fromkeys(node.origin for node in group.nodes))
    return Fused(workload, list(writer.inputs), group.outputs, origins)


@functools.lru_cache(maxsize=256)
def _parsed(
    lines: tuple[str, ...], inputs: tuple[Tensor, ...], outputs: tuple[tuple[str, str], ...]
) -> Workload:
    """A model repeats the same few programs in each layer, so each is parsed only once."""
    return Workload.parse({
        "program": lines,
        "inputs": {tensor.name: {"shape": tensor.shape, "dtype": tensor.dtype} for tensor in inputs},
        "constants": [tensor.name for tensor in inputs if tensor.constant],
        "outputs": dict(outputs),
    })  # fmt: skip


class _Writer:
    def __init__(self, group: Group, turned: Container[Value]) -> None:
        self._turned = turned
        self._group, self._members = group, set(group.nodes)
        self._uses = Counter(
            _underneath(operand) for node in group.nodes for operand in node.operands
        )
        self._extents: dict[str, int] = {}
        self._stages: dict[Value, str] = {}
        self._readers: list[Node] = []  # whose element is being written
        self.inputs: dict[Value, str] = {}
        self.lines: list[str] = []

    def stage(self, value: Value) -> str:
        if value not in self._stages:
            assert value.producer
            outer, self._extents = self._extents, {}
            declared, axes = self._declare("i", self.laid_out(value, value.shape))
            body = self._element(
                value.producer, [axes[0], axes[-1], *axes[1:-1]] if value in self._turned else axes
            )
            self._extents = outer
            self._stages[value] = name = (
                f"{'Y' if value in self._group.outputs else 'T'}{len(self.lines)}"
            )
            self.lines.append(f"{name}[{declared}] = {body}" if axes else f"{name} = {body}")
        return self._stages[value]

    def is_turned(self, value: Value) -> bool:
        return value in self._turned

    def laid_out(self, value: Value, items: Sequence[T]) -> Sequence[T]:
        return channels_last(items) if value in self._turned else items

    def bind(self, extents: Sequence[int]) -> tuple[str, list[Index]]:
        return self._declare("k", extents)

    def simplified(self, index: Index) -> Index:
        return index.simplified(self._extents)

    def read(self, value: Value, at: At, fill: str | None = None) -> str:
        node = value.producer
        if value.literal is not None and not math.isnan(value.literal) and fill is None:
            return repr(value.literal) if value.literal >= 0 else f"({value.literal!r})"
        if node is None or not self._is_ours(node):
            prefix = "W" if value.is_constant else "X"
            name = self.inputs.setdefault(value, f"{prefix}{len(self.inputs)}")
        elif fill is None and self._is_inlined(node) and _is_short(at):
            text = self._element(node, at)
            return text if node.kind in (*VIEWS, Kind.REDUCE) else f"({text})"
        else:
            name = self.stage(value)
        element = f"{name}[{','.join(map(str, self.laid_out(value, at)))}]" if at else name
        return element if fill is None else f"pad({element}, {fill})"

    def _declare(self, letter: str, extents: Sequence[int]) -> tuple[str, list[Index]]:
        first = sum(name.startswith(letter) for name in self._extents)
        axes = {f"{letter}{number}": extent for number, extent in enumerate(extents, first)}
        self._extents |= axes
        return ",".join(f"{name}:{extent}" for name, extent in axes.items()), list(
            map(Index.of, axes)
        )

    def _element(self, node: Node, at: At) -> str:
        if len(self._readers) >= _MAX_DEPTH:
            raise WorkloadError(f"its chain of operations is longer than the limit of {_MAX_DEPTH}")
        is_view = node.kind in VIEWS and node not in self._members
        self._readers.append(self._readers[-1] if is_view and self._readers else node)
        text = node.element(self, at)
        self._readers.pop()
        return text

    def _is_ours(self, node: Node) -> bool:
        """A reshape of what is stored elsewhere is the same memory, so it is an input by itself."""
        if node in self._members:
            return True
        if node.kind is Kind.RESHAPE:
            source = node.operands[0]
            is_unnamed = not node.output.name and _squeezed(source) == _squeezed(node.output)
            return (
                is_unnamed
                or source.literal is not None
                or bool(source.producer and self._is_ours(source.producer))
            )
        return node.is_unstored

    def _is_inlined(self, node: Node) -> bool:
        if node.kind in VIEWS and node not in self._members:
            return True
        reader, value = self._readers[-1], node.output
        if value.is_constant or self._uses[value] > 1 or value in self._group.outputs:
            return False
        if reader.kind is Kind.REDUCE:
            return node.kind is Kind.MAP
        return reader.kind in (Kind.MAP, Kind.VIEW) and reader.output.size == value.size


def _is_short(at: At) -> bool:
    terms = sum(index.size for index in at)
    return terms <= _MAX_INLINED_TERMS and all(i.nesting <= _MAX_INLINED_NESTING for i in at)


def _squeezed(value: Value) -> list[int]:
    return [size for size in value.shape if size > 1]


def _underneath(value: Value) -> Value:
    while (node := value.producer) and node.kind in VIEWS and node.is_unstored:
        value = node.operands[0]
    return value
