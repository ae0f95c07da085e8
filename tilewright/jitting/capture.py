"""A function as `jit` sees it: its syntax tree, and what its names from outside stand for."""

from __future__ import annotations

import ast
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensor_ir.loops.names import assigned_names, loaded_names, stored_into
from tensor_ir.loops.source import ALLOCATIONS, CASTS, FUNCTIONS, Outside
from tilewright_runtime.caching import cached_property

_UNKNOWN = "an unknown object"
_SHAPING_OPERATORS = (
    ast.FloorDiv,
    ast.Mod,
    ast.Pow,
    ast.LShift,
    ast.RShift,
)  # by their right operand


@dataclass(frozen=True)
class Captured:
    """A captured function. Its `tree` has the lines of its file, and is None if there is no source."""

    function: Callable[..., Any]
    tree: ast.FunctionDef | None

    @staticmethod
    def of(function: types.FunctionType) -> Captured:
        """Reads the source now, since the file may change while the program runs."""
        with suppress(OSError, SyntaxError):
            lines, first = inspect.getsourcelines(function.__code__)
            text = "".join(lines)
            is_indented = text[0].isspace()
            node = ast.parse("if True:\n" * is_indented + text).body[0]
            node = node.body[0] if isinstance(node, ast.If) else node
            if isinstance(node, ast.FunctionDef) and node.name == function.__code__.co_name:
                return Captured(function, ast.increment_lineno(node, first - 1 - is_indented))
        return Captured(function, None)

    def defining(self, tree: ast.FunctionDef, more: dict[str, Any] | None = None) -> Captured:
        """Makes a function from a tree that was cut from this one, with the same names from outside."""
        names, defined = self.namespace | (more or {}), dict[str, Any]()
        module = ast.fix_missing_locations(ast.Module([tree], []))
        exec(compile(module, self.function.__code__.co_filename, "exec"), names, defined)
        return Captured(defined[tree.name], tree)

    @cached_property
    def parameters(self) -> list[str]:
        code = self.function.__code__
        return list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])

    @property
    def namespace(self) -> dict[str, Any]:
        """The present values of its globals and its closure."""
        names = dict(self.function.__globals__)
        for name, cell in zip(
            self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # the enclosing function has not assigned it yet
                names[name] = cell.cell_contents
        return names

    @property
    def outside(self) -> Outside:
        names = self.namespace
        used = loaded_names(self.tree.body if self.tree else ())
        return {name: _meaning(names[name]) for name in used if name in names}

    @cached_property
    def shaping_places(self) -> frozenset[int]:
        """The arguments that may reach a bound, a subscript, a shape or a test."""
        names = shaping_names(self.tree.body) if self.tree else set()
        return frozenset(place for place, name in enumerate(self.parameters) if name in names)

    @cached_property
    def written_places(self) -> list[int]:
        """The arguments that it may write into."""
        if self.tree is None:
            return list(range(len(self.parameters)))
        outside, names = self.outside, stored_into(self.tree.body)
        for call in (node for node in ast.walk(self.tree) if isinstance(node, ast.Call)):
            root, dot, rest = ast.unparse(call.func).partition(".")
            if f"{outside.get(root, root)}{dot}{rest}" not in _HARMLESS and rest != "copy":
                names.update(loaded_names([call]))
        names = _with_sources(names, self.tree.body, _may_alias)
        return [place for place, name in enumerate(self.parameters) if name in names]


_HARMLESS = FUNCTIONS | {*ALLOCATIONS, *CASTS, "range", "numba.prange"}


def shaping_names(body: list[ast.stmt]) -> set[str]:
    """Gives the names whose values may reach a bound, a subscript, a shape or a test."""
    shaping: list[ast.AST] = []
    for node in (inner for statement in body for inner in ast.walk(statement)):
        match node:
            case (
                ast.For(iter=part)
                | ast.Subscript(slice=part)
                | ast.If(test=part)
                | ast.IfExp(test=part)
                | ast.Assert(test=part)
            ):
                shaping.append(part)
            case ast.BinOp(op=operator, right=part) | ast.AugAssign(op=operator, value=part) if (
                isinstance(operator, _SHAPING_OPERATORS)
            ):
                shaping.append(part)
            case ast.Call(function, operands, keywords) if (
                f"numpy.{ast.unparse(function).rpartition('.')[2]}" in ALLOCATIONS
            ):
                shaping += [*operands[:1], *keywords]
    return _with_sources(loaded_names(shaping), body, lambda _: True)


def _with_sources(
    names: Iterable[str], body: list[ast.stmt], is_followed: Callable[[ast.expr], bool]
) -> set[str]:
    """Adds the names that these are assigned from, through the values that are followed."""
    found, flows = set(names), []
    for node in (inner for statement in body for inner in ast.walk(statement)):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.For):
            value, targets = (
                (node.iter, [node.target]) if isinstance(node, ast.For) else (node.value, [node])
            )
            if value and is_followed(value):
                flows.append((set(assigned_names(targets)), set(loaded_names([value]))))
    while more := set().union(*(sources for targets, sources in flows if targets & found)) - found:
        found |= more
    return found


def _may_alias(value: ast.expr) -> bool:
    """Tells whether a value may be an array that it names, or a view of one. Calls are judged apart."""
    return not isinstance(value, ast.BinOp | ast.UnaryOp | ast.Compare | ast.Call)


def _meaning(value: object) -> str | float:
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, bool | int | float | np.integer | np.bool_):
        return value.item() if isinstance(value, np.generic) else value
    modules = {"math": math, "numpy": np, "numba": sys.modules.get("numba")}
    for full_name in sorted(_HARMLESS):
        module, _, name = full_name.rpartition(".")
        if getattr(modules.get(module), name, _UNKNOWN) is value:
            return full_name
    return _UNKNOWN
