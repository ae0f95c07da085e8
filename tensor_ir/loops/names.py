"""Finds which names a piece of Python assigns, and which it may read before it assigns them."""

import ast
from collections.abc import Iterable, Sequence


def assigned_names(nodes: Iterable[ast.AST]) -> list[str]:
    """Gives the names that are assigned anywhere in the nodes."""
    return _names(nodes, ast.Store)


def loaded_names(nodes: Iterable[ast.AST]) -> list[str]:
    return _names(nodes, ast.Load)


def _names(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> list[str]:
    found = (inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name))
    return list(dict.fromkeys(name.id for name in found if isinstance(name.ctx, context)))


def stored_into(nodes: Iterable[ast.AST]) -> set[str]:
    """Gives the names of the arrays that the nodes assign an element or a part of."""
    found = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.AugAssign):  # this changes a whole array in place
            found.update(assigned_names([node.target]))
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            root: ast.expr = node
            while isinstance(root, ast.Subscript | ast.Attribute):
                root = root.value
            found.update(loaded_names([root]))
    return found


def exposed_names(statements: Sequence[ast.stmt]) -> set[str]:
    """Gives the names whose values from before the statements may be read by them."""
    exposed: set[str] = set()
    _expose(statements, set(), exposed)
    return exposed


def _expose(statements: Sequence[ast.stmt], known: set[str], exposed: set[str]) -> set[str]:
    """Adds to `exposed`, and gives the names that are surely assigned after the statements."""
    known = set(known)
    for statement in statements:
        if isinstance(statement, ast.For | ast.While | ast.If):
            head = statement.iter if isinstance(statement, ast.For) else statement.test
            exposed.update(set(loaded_names([head])) - known)
            counters = assigned_names([statement.target]) if isinstance(statement, ast.For) else []
            first = _expose(statement.body, known | set(counters), exposed)
            second = _expose(statement.orelse, known, exposed)
            if isinstance(statement, ast.If):
                known = first & second
            continue
        updated = assigned_names([statement]) if isinstance(statement, ast.AugAssign) else []
        exposed.update({*loaded_names([statement]), *updated} - known)
        if isinstance(statement, ast.Assign):
            known.update(assigned_names(statement.targets))
    return known
