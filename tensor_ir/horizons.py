"""Finds how far along an axis a masked reduction has to go, and which stages need go no further.

    S[i,j] = where(j <= i, Q[i] * K[j], -inf)
    top[i] = max over j of S[i,j]                 past the *horizon* i + 1, every term is -inf
    E[i,j] = exp(S[i,j] - top[i])                 there it is 0, but nobody needs it
    O[i] = sum over j of E[i,j] * V[j]            there every term is 0

So all four stages may stop at the horizon. An infinity or NaN in V then no longer reaches the rows
that cannot see it, which is why this needs `numerics.rewrites`.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from tensor_ir.expression import Call, Const, Expr, IndexTest, Read
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index

_IDENTITIES = {"sum": 0.0, "max": -math.inf}


class Horizon(NamedTuple):
    """A horizon is the first place along `axis` that a mask hides. It is in the stage's other axes."""

    axis: str
    end: Index

    @property
    def test(self) -> Index:
        """The index that is at most 0 wherever the mask does not hide an element."""
        return Index.of(self.axis) - self.end + 1


@functools.lru_cache(maxsize=64)
def horizons(graph: Graph) -> Mapping[str, Horizon]:
    """Gives the stages that may stop at a horizon: reductions, and what only those read."""
    if not graph.may_round:
        return {}
    tails: dict[str, tuple[Index, float]] = {}  # of a stage: a test, and its value where that fails
    found: dict[str, Horizon] = {}
    for stage in graph.stages:
        if stage.dependences or not (test := _first_test(graph, stage, tails)):
            continue
        value = _hidden_value(graph, stage.body, test, tails)
        if value is not None and not stage.reducer:
            tails[stage.name] = test, value
        elif value is not None and value == _IDENTITIES.get(str(stage.reducer)):
            (along, *others) = stage.reduced
            if not others and test.slope(along.name) == 1:
                found[stage.name] = Horizon(along.name, Index.of(along.name) - test + 1)
    for stage in reversed(graph.stages if found else ()):
        if stage.name not in found and (horizon := _needed_up_to(graph, stage, found)):
            found[stage.name] = horizon
    return found


def _at(graph: Graph, read: Read, index: Index) -> Index:
    """Restates an index of a stage in the axes of its reader."""
    axes = (axis.name for axis in graph.stage[read.tensor].axes)
    return index.substitute(dict(zip(axes, read.indices, strict=True)))


def _as_at_most(test: IndexTest) -> Index | None:
    if test.comparison not in ("le", "lt") or not test.index.is_affine:
        return None
    return test.index + 1 if test.comparison == "lt" else test.index


def _first_test(
    graph: Graph, stage: FlatStage, tails: Mapping[str, tuple[Index, float]]
) -> Index | None:
    """Gives the first mask between two axes that a stage has, or that a stage which it reads has."""
    own = (_as_at_most(node) for node in stage.nodes if isinstance(node, IndexTest))
    inherited = (_at(graph, r, tails[r.tensor][0]) for r in stage.reads if r.tensor in tails)
    tests = filter(None, (*inherited, *own))
    return next((test for test in tests if test.is_affine and len(test.variables()) > 1), None)


def _hidden_value(
    graph: Graph, expr: Expr, test: Index, tails: Mapping[str, tuple[Index, float]]
) -> float | None:
    """Gives the value that an expression has wherever `test <= 0` fails, if that is 0 or -inf."""

    def fails(condition: Expr) -> bool:
        if isinstance(condition, Call):
            return condition.function == "and" and any(map(fails, condition.arguments))
        return isinstance(condition, IndexTest) and _as_at_most(condition) == test

    known: dict[int, float | None] = {}

    def value(node: Expr) -> float | None:
        if id(node) not in known:
            known[id(node)] = worked_out(node)
        return known[id(node)]

    def worked_out(node: Expr) -> float | None:
        match node:
            case Const(number) if number in _IDENTITIES.values():
                return number
            case Read(tensor, _, None) if tensor in tails:
                return tails[tensor][1] if _at(graph, node, tails[tensor][0]) == test else None
            case Call("where", (condition, chosen, otherwise)):
                is_decided = fails(condition) or value(chosen) == value(otherwise)
                return value(otherwise) if is_decided else None
            case Call("exp", (x,)) if value(x) == -math.inf:
                return 0.0
            case Call("add" | "sub", (x, _)) | Call("add", (_, x)) if value(x) == -math.inf:
                return -math.inf
            case Call("mul" | "div", (x, Const(factor))) if 0 < factor < math.inf:
                return value(x)
            case Call("mul" | "div" as function, (x, y)):
                return 0.0 if value(x) == 0 or (function == "mul" and value(y) == 0) else None
        return None

    return value(expr)


def _needed_up_to(graph: Graph, stage: FlatStage, found: Mapping[str, Horizon]) -> Horizon | None:
    """Gives the horizon of a stage's readers, if they all have the same and read it plainly."""
    if stage.name in graph.output_names or stage.dependences:
        return None
    needed: set[Horizon | None] = set()
    for reader in graph.stages:
        for read in (read for read in reader.reads if read.tensor == stage.name):
            own = {i.variable: a.name for i, a in zip(read.indices, stage.axes, strict=True)}
            horizon = found.get(reader.name)
            if not horizon or read.border or not own.keys() >= set(horizon.test.variables()):
                return None
            renamed = {str(theirs): Index.of(name) for theirs, name in own.items()}
            needed.add(Horizon(own[horizon.axis], horizon.end.substitute(renamed)))
    return needed.pop() if len(needed) == 1 else None
