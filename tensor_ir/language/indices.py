"""Parses index expressions, and finds the extents of the axes that they use."""

import ast
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensor_ir import limits
from tensor_ir.errors import alternatives
from tensor_ir.expression import Axis
from tensor_ir.index import Index, Wrapped
from tensor_ir.language.expansion import Expansion
from tensor_ir.language.source import Line
from tilewright_runtime.sizes import Size, capacities, least, most

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

_ENUMERATED_POINTS = 1 << 20  # the most points at which one index is evaluated to find its range
_RULE = "an index is a sum of axes times whole numbers, with // and % by constants"


def subscripts(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def parse_index(line: Line, node: ast.expr, scope: Mapping[str, int]) -> Index:
    """Gives the node as an index expression, or raises an error that says why it is none."""
    index = as_index(line, node, scope)
    if index is not None:
        return index
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and part.id not in scope and part.id not in line.dims:
            raise line.error(
                part,
                f"{part.id} is not an axis here; put it on the left or reduce over it, "
                f"as in sum[{part.id}](...); {alternatives(part.id, scope)}",
            )
    raise line.error(node, _RULE)


def as_index(line: Line, node: ast.expr, scope: Mapping[str, int]) -> Index | None:
    """Gives the node as an index expression, or None if it is some other expression."""
    if not isinstance(node, ast.Constant | ast.Name | ast.UnaryOp | ast.BinOp):
        return None
    if node not in line.indices:
        index = _as_any_index(line, node, scope)
        line.indices[node] = index if index and _is_small(line, node, index, scope) else None
    return line.indices[node]


def _as_any_index(line: Line, node: ast.expr, scope: Mapping[str, int]) -> Index | None:
    index = None
    if isinstance(node, ast.Constant) and type(node.value) is int:
        index = Index((), node.value)
    elif isinstance(node, ast.Name) and node.id in scope:
        index = Index.of(node.id)
    elif isinstance(node, ast.Name) and node.id in line.dims:
        index = Index.of_size(line.dims[node.id])
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
        index = as_index(line, node.operand, scope)
        if index is not None and isinstance(node.op, ast.USub):
            index *= -1
    elif isinstance(node, ast.BinOp):
        right = as_index(line, node.right, scope)
        left = None if right is None else as_index(line, node.left, scope)
        if left is not None and right is not None:
            index = _combine(line, node, left, right)
    return index


def _is_small(line: Line, node: ast.expr, index: Index, scope: Mapping[str, int]) -> bool:
    """Says whether the values fit an index. Larger ones are floats, and too long an index is refused."""
    if index.size > limits.INDEX_TERMS or index.nesting > limits.INDEX_NESTING:
        raise line.error(
            node,
            f"the limit for one index is {limits.INDEX_TERMS} terms, with // and % nested "
            f"{limits.INDEX_NESTING} deep; read through a stage in between",
        )
    extents = {name: most(scope[name]) for name in index.variables()}
    return index.magnitude(extents) <= limits.INDEX_MAGNITUDE


def _combine(line: Line, node: ast.BinOp, left: Index, right: Index) -> Index | None:
    """Applies the node's operator to two indices. Gives None if the result is no index, as for `i * j`."""
    if isinstance(node.op, ast.Add):
        return left + right
    if isinstance(node.op, ast.Sub):
        return left - right
    if isinstance(node.op, ast.Mult) and right.as_size is None:
        left, right = right, left
    if (by := right.as_size) is None:
        return None
    if isinstance(node.op, ast.Mult):
        return left * by
    if isinstance(node.op, ast.FloorDiv | ast.Mod):
        if by == 0 or (isinstance(by, Size) and by.least < 0):
            raise line.error(node.right, "an index is divided by zero")
        return left // by if isinstance(node.op, ast.FloorDiv) else left % by
    return None


def bind_axes(
    line: Line, binder: ast.Subscript, body: ast.expr, shapes: Shapes, scope: Mapping[str, int]
) -> tuple[Axis, ...]:
    """Gives the axes that `Y[y:56, x]` or `sum[k]` introduces, with stated or inferred extents."""
    declared: dict[str, tuple[ast.Name, ast.expr | None]] = {}
    for node in subscripts(binder):
        name, stated = (node.lower, node.upper) if isinstance(node, ast.Slice) else (node, None)
        if not isinstance(name, ast.Name) or getattr(node, "step", None):
            raise line.error(node, "expected an axis name, or a name with its extent like y:56")
        if name.id in scope or name.id in declared:
            raise line.error(name, f"axis {name.id} is already in use here; choose another name")
        if shapes.get(name.id) == ():
            raise line.error(name, f"{name.id} is already a scalar; choose another axis name")
        declared[name.id] = name, stated
    if len(scope) + len(declared) > limits.AXES:
        raise line.error(binder, f"more than {limits.AXES} axes are in use here")
    axes, elements = [], tensor_elements(body)
    for name, stated in declared.values():
        if stated is None:
            axes.append(Axis(name.id, _inferred_extent(line, name, elements, shapes)))
            continue
        index = as_index(line, stated, {})
        extent = None if index is None else index.as_size
        if extent is None or least(extent) < 0 or most(extent) < 1:
            raise line.error(
                stated, f"the extent of {name.id} must be a whole number from 1 to 2**48"
            )
        axes.append(Axis(name.id, extent))
    points = math.prod(capacities([*scope.values(), *(axis.extent for axis in axes)]))
    if points > limits.POINTS:
        raise line.error(binder, f"this takes {points:.2e} steps; the limit is {limits.POINTS:.2e}")
    return tuple(axes)


def tensor_elements(body: ast.expr) -> list[ast.Subscript]:
    """Gives every `A[i,j]`, outer ones first, but no `sum[k]`."""
    nodes = [body]
    for node in nodes:
        if isinstance(node, ast.Call):
            nodes += node.args
        elif isinstance(node, ast.Subscript):
            nodes += [index for index in subscripts(node) if not isinstance(index, ast.Name)]
        else:
            nodes += [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    return [node for node in nodes if isinstance(node, ast.Subscript)]


def _inferred_extent(
    line: Line, axis: ast.Name, elements: list[ast.Subscript], shapes: Shapes
) -> int:
    """Gives the size of the dimensions that the axis indexes alone, which must all agree."""
    found: tuple[int, str] | None = None
    for node in elements:
        tensor = getattr(node.value, "id", "")
        for extent, index in zip(shapes.get(tensor, ()), subscripts(node), strict=False):
            if not (isinstance(index, ast.Name) and index.id == axis.id):
                continue
            if found and found[0] != extent:
                raise line.error(
                    index,
                    f"axis {axis.id} has extent {found[0]} in {found[1]} but {extent} in {tensor}; "
                    f"fix the shapes, or state it as {axis.id}:{min(extent, found[0], key=most)}",
                )
            found = extent, tensor
    if found is None:
        raise line.error(
            axis, f"axis {axis.id} indexes no dimension alone; state its extent, like {axis.id}:56"
        )
    return found[0]


def reach(
    line: Line, node: ast.expr, index: Index, scope: Mapping[str, int], expansion: Expansion
) -> tuple[int, int]:
    """Gives the least and the greatest value of an index.

    Intervals overstate the range of `x - x // 2`, so over few points every value is computed.
    """
    names = list(dict.fromkeys(index.variables()))
    points = math.prod(scope[name] for name in names)
    if isinstance(points, Size) or index.sizes():
        return index.reach(scope)
    if index.is_affine or points > _ENUMERATED_POINTS:
        return index.bounds(scope)
    expansion.list_values(line, node, points * index.size)
    grids = np.ix_(*(np.arange(scope[name]) for name in names))
    values = index_values(index, dict(zip(names, grids, strict=True)))
    return int(values.min()), int(values.max())


def index_values(index: Index, grid: Mapping[str, NDArray[np.int64]]) -> NDArray[np.int64]:
    """Evaluates the index at every point of an open grid."""
    total = np.asarray(index.offset, dtype=np.int64)
    for atom, coefficient in index.terms:
        if isinstance(atom, str):
            values = grid[atom]
        elif not isinstance(atom, Wrapped):
            raise ValueError(f"{atom} has no value yet")
        elif atom.op == "div":
            values = index_values(atom.inner, grid) // atom.by
        elif atom.op == "mod":
            values = index_values(atom.inner, grid) % atom.by
        else:
            values = np.clip(index_values(atom.inner, grid), 0, atom.by - 1)
        total = total + coefficient * values
    return total
