"""Analyses recurrences, which are stages that read their own earlier elements, and solves linear ones."""

import numpy as np

from measure.reference.grids import Array
from tensor_ir.dependence import Dependence, dependences
from tensor_ir.expression import Call, Expr, Read, Reduce, extents_of, reads, walk
from tensor_ir.program import Stage


def dependences_of(stage: Stage) -> list[Dependence]:
    """Gives the ways in which a stage's elements depend on others of the same stage."""
    inner = (axis for node in walk(stage.body) if isinstance(node, Reduce) for axis in node.axes)
    return dependences(stage.name, stage.axes, reads(stage.body), extents_of((*stage.axes, *inner)))


def stepped_axes(stage: Stage) -> list[str]:
    """Names the axes that must be walked one position at a time. All others can be done at once."""
    carriers = {dependence.carrier for dependence in dependences_of(stage)}
    return [axis.name for axis in stage.axes if axis.name in carriers]


def linear_step(stage: Stage) -> tuple[int, int] | None:
    """Gives `(dimension, distance)` if a stage is `a * earlier + b`, as a prefix sum is.

    `earlier` is its own element that lies `distance` back along `dimension`.
    """
    found = dependences_of(stage)
    if len(found) != 1 or not found[0].is_uniform or not _is_affine(stage.body, found[0].read):
        return None
    moved = [(d, gap) for d, (gap, _) in enumerate(found[0].distances.values()) if gap]
    return moved[0] if len(moved) == 1 else None


def _is_affine(expr: Expr, own: Read) -> bool:
    """Says whether an expression has the form `a * own + b`, where neither `a` nor `b` reads `own`."""
    if own not in reads(expr) or expr == own:
        return True
    if not isinstance(expr, Call):
        return False
    free = [own not in reads(argument) for argument in expr.arguments]
    allowed = {
        "add": True,
        "sub": True,
        "neg": True,
        "mul": any(free),
        "div": free[-1],
        "where": free[0],
    }
    return allowed.get(expr.function, False) and all(_is_affine(a, own) for a in expr.arguments)


def solve_linear(factors: Array, terms: Array, dimension: int, distance: int) -> Array:
    """Solves `s[t] = factors[t] * s[t - distance] + terms[t]` along one dimension.

    Each pass over the whole array doubles how far back every element has looked.
    """
    a, s = (np.moveaxis(np.array(array), dimension, 0) for array in (factors, terms))
    while distance < len(s):
        s[distance:] += a[distance:] * s[:-distance]
        a[distance:] = a[distance:] * a[:-distance]
        distance *= 2
    return np.moveaxis(s, 0, dimension)
