"""Cuts a function that is not affine into parts, so that those which are can still be tuned.

Each part is a function of its own with some of the loops, and Python runs what lies between them:

    def f(A, x, at):                          def f(A, x, at):
        for i in ...: x[i] = ...                  part0(A, x)         # tuned
        for i in ...: A[at[i]] += x[i]            part1(A, x, at)     # under Numba

A loop over time whose number of trips depends on data stays in Python too, if each trip has much to do.
"""

import ast
import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tensor_ir.loops.names import assigned_names, exposed_names, loaded_names
from tensor_ir.loops.source import function_of
from tilewright.jitting.capture import shaping_names

_LOOPS = (ast.For, ast.While)
# Inside these a loop would run in Python, or a name would change its meaning in a function of its own.
_IMMOVABLE = (
    ast.Try, ast.With, ast.Match, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal, ast.Delete,
    ast.FunctionDef, ast.Lambda,
)  # fmt: skip


class Split(NamedTuple):
    """A function as `glue` that calls `parts` by their names."""

    glue: ast.FunctionDef
    parts: list[ast.FunctionDef]


def split(
    function: ast.FunctionDef, parameters: list[str], line: int | None, is_large: bool
) -> Split | None:
    """Cuts a function around the statement at a line, or gives None if that would free no loop.

    Only if its arrays are `is_large` may Python run a loop.
    """
    body = copy.deepcopy(function.body)
    if any(isinstance(node, _IMMOVABLE) for node in _nodes(body)):
        return None
    splitter = _Splitter(function.name, line, is_large)
    glue, parts = (
        splitter.block(body, set(parameters), needed=set(), is_outermost=True),
        splitter.parts,
    )
    is_finer = all(_size(part) < _size(function) for part in parts)
    is_useful = (len(parts) > 1 or splitter.has_taken_cause) and any(
        count_nests(p.body) for p in parts
    )
    if splitter.has_kept_loop or not (is_finer and is_useful):
        return None
    return Split(ast.copy_location(function_of(function.name, parameters, glue), function), parts)


def _size(function: ast.FunctionDef) -> int:
    """Counts the statements, but for a `return` of plain names, which every part may have."""
    plain = (ast.Return, ast.Tuple, ast.Name, ast.Load)
    statements = (node for node in ast.walk(function) if isinstance(node, ast.stmt))
    return sum(not all(isinstance(n, plain) for n in ast.walk(node)) for node in statements)


def count_nests(body: Sequence[ast.stmt]) -> int:
    """Counts the outermost `for` loops, each of which gets a share of the time for tuning."""
    inner = (
        getattr(node, "body", []) + getattr(node, "orelse", [])
        for node in body
        if not isinstance(node, ast.For)
    )
    return sum(isinstance(node, ast.For) for node in body) + sum(map(count_nests, inner))


class _Splitter:
    def __init__(self, name: str, line: int | None, is_large: bool) -> None:
        self._name, self._line, self._is_large = name, line, is_large
        self.parts: list[ast.FunctionDef] = []
        self.has_taken_cause = False  # whether the glue now does what was not affine
        self.has_kept_loop = (
            False  # whether a loop that must not run in Python could not be cut out
        )

    def block(
        self, body: list[ast.stmt], known: set[str], needed: set[str], is_outermost: bool = False
    ) -> list[ast.stmt]:
        """Gives the glue for a block. `known` may be assigned before it, and `needed` is read after it."""
        glue: list[ast.stmt] = []
        done = 0
        for role, run in itertools.groupby(body, self._role):
            own = list(run)
            if role == "returns":  # a part can return only for the whole function
                self.has_kept_loop |= not is_outermost
                return [*glue, self._part(body[done:], known, None)]
            for statements in [own] if role == "loops" else [[node] for node in own]:
                done += len(statements)
                after = needed | exposed_names(body[done:])
                glue.append(
                    self._part(statements, known, after)
                    if role in ("loops", "cause")
                    else self._kept(statements[0], known, after)
                )
                known = known | set(assigned_names(statements))
        return glue

    def _role(self, node: ast.stmt) -> str:
        """Says what becomes of a statement. Only "loops" are joined with their neighbours."""
        is_cause = self._line is not None and node.lineno <= self._line <= (
            node.end_lineno or node.lineno
        )
        if not isinstance(node, _LOOPS) or (
            self._is_time_loop(node) and (is_cause or isinstance(node, ast.While))
        ):
            self.has_taken_cause |= is_cause
            return "glue"
        if _returns(node):
            return "returns"
        return "cause" if is_cause or isinstance(node, ast.While) else "loops"

    def _is_time_loop(self, loop: ast.For | ast.While) -> bool:
        """Tells whether a loop repeats the same large nests on every trip."""
        nests = [node for node in loop.body if isinstance(node, ast.For)]
        changing = set(assigned_names([loop])) - set(assigned_names(nests))
        swapped = {
            node.value.id
            for node in _nodes(nests)
            if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)
        }
        is_steady = not (changing - swapped) & shaping_names(list(nests))
        is_long = any(
            loaded_names(node.iter.args) for node in nests if isinstance(node.iter, ast.Call)
        )
        has_others = any(
            isinstance(n, _LOOPS) for n in _nodes([s for s in loop.body if s not in nests])
        )
        return (
            self._is_large
            and is_steady
            and is_long
            and not (has_others or any(map(_returns, nests)))
        )

    def _kept(self, node: ast.stmt, known: set[str], needed: set[str]) -> ast.stmt:
        """Gives a statement of the glue, with the loops inside it as parts."""
        if isinstance(node, _LOOPS):
            known = known | set(assigned_names([node.target] if isinstance(node, ast.For) else []))
            node.body = self.block(node.body, known, needed | exposed_names([node]))
        elif isinstance(node, ast.If):
            node.body, node.orelse = (
                self.block(arm, known, needed) for arm in (node.body, node.orelse)
            )
        return node

    def _part(self, body: list[ast.stmt], known: set[str], needed: set[str] | None) -> ast.stmt:
        """Makes a part and gives its call. With no `needed`, it returns what the function does."""
        results = "".join(f"{name}, " for name in assigned_names(body) if name in (needed or ()))
        if results:
            body = [*body, _statement(f"return {results}", body[-1])]
        parameters = sorted(exposed_names(body) & known)
        name = f"{self._name}_from_line_{body[0].lineno}"
        self.parts.append(ast.copy_location(function_of(name, parameters, body), body[0]))
        receiver = "return " if needed is None else f"{results} = " if results else ""
        return _statement(f"{receiver}{name}({', '.join(parameters)})", body[0])


def _statement(text: str, like: ast.stmt) -> ast.stmt:
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        ast.copy_location(node, like)
    return statement


def _nodes(trees: Sequence[ast.AST]) -> list[ast.AST]:
    return [node for tree in trees for node in ast.walk(tree)]


def _returns(node: ast.stmt) -> bool:
    return any(isinstance(inner, ast.Return) for inner in ast.walk(node))
