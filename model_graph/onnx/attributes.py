"""Gives access to a node's attributes, and records which of them have been looked at."""

import math
from collections.abc import Iterable
from typing import Any

from onnx import helper

from model_graph.nodes import UnsupportedError
from model_graph.onnx.failures import MalformedError
from model_graph.origins import label
from tensor_ir.errors import shown

_MAY_BE_NON_FINITE = ("min", "max", "value")  # bounds and fill values


class Attributes:
    """The attributes of a node whose names and types its schema has accepted.

    A translation must look at each one, or the node is refused. So an attribute that a later opset
    adds is never silently ignored.
    """

    def __init__(self, node: Any) -> None:
        self._given = {attribute.name: attribute for attribute in node.attribute}
        self._unread = dict.fromkeys(self._given)

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def get(self, name: str, default: Any = None) -> Any:
        """Gives an attribute's value and marks it as read. Most floats must be finite."""
        if name not in self._given:
            return default
        self._unread.pop(name, None)
        value = helper.get_attribute_value(self._given[name])
        if isinstance(value, float) and not math.isfinite(value) and name not in _MAY_BE_NON_FINITE:
            raise UnsupportedError(f"its {name} is {value}")
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def flag(self, name: str, default: bool = False) -> bool:
        """Reads an attribute that must be 0 or 1. Runtimes differ on what other numbers mean."""
        return bool(self.choice(name, int(default), int(not default)))

    def choice(self, name: str, default: Any, *others: Any) -> Any:
        """Reads an attribute, and refuses the node unless it is the default or one of the others."""
        value = self.get(name, default)
        if value != default and value not in others:
            raise UnsupportedError(f"its {name} is {shown(value)}")
        return value

    def sizes(self, name: str, count: int, least: int) -> list[int]:
        """Reads a list of `count` numbers that are at least `least`, which is also their default."""
        values: list[int] = self.get(name, [least] * count)
        if len(values) != count or min(values, default=least) < least:
            raise MalformedError(f"its {name} must be {count} numbers from {least} up")
        return values

    def pass_over(self, names: Iterable[str]) -> None:
        """Marks attributes as read that a translation has no need to look at."""
        for name in names:
            self._unread.pop(name, None)

    def refuse_unread(self) -> None:
        """Raises UnsupportedError if the translation has not looked at every attribute."""
        if self._unread:
            first = next(iter(self._unread))
            raise UnsupportedError(f"its attribute {label(first)} has no program")
