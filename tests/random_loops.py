"""Draws functions of plain loops, and trees for them that may or may not be legal."""

from dataclasses import replace

import numpy as np

from search_space.loops import moves
from tensor_ir.loops.tree import Kind, Row

SIZE = 13  # of every axis. Counters stay below 6, so that most sums of two are in bounds.
INPUTS = {"A": [SIZE, SIZE], "B": [SIZE, SIZE], "x": [SIZE], "y": [SIZE], "c": 0.5}


def random_arguments(seed):
    rng = np.random.default_rng(seed)
    return [rng.uniform(0.5, 1, x) if isinstance(x, list) else x for x in INPUTS.values()]


def random_function(rng):
    lines = ["def f(A, B, x, y, c):", "    s = 0.25", "    t = c", f"    w = np.zeros({SIZE})"]
    for _ in range(rng.randint(1, 2)):
        lines += _loop(rng, [], 1)
    return "\n".join([*lines, "    return s, w"])


def _loop(rng, counters, indent):
    name, outer = "ijk"[len(counters)], rng.choice(counters) if counters else "2"
    last = rng.choice([6, 6, SIZE - 1])
    bounds = rng.choice(
        [f"{last}"] * 4
        + [f"1, {last}", f"{outer}", f"{outer} + 1, {last}", f"{last - 1}, -1, -1", f"0, {last}, 2"]
        + [f"max({outer} - 2, 0), min({outer} + 3, {last})", f"{outer} % 2, {last}, 2"]
    )
    lines, counters = [f"{'    ' * indent}for {name} in range({bounds}):"], [*counters, name]
    for _ in range(rng.choice([1, 1, 2, 3])):
        is_loop = len(counters) < 3 and rng.random() < 0.55
        lines += (_loop if is_loop else _statement)(rng, counters, indent + 1)
    return lines


def _statement(rng, counters, indent):
    margin = "    " * indent
    if indent < 5 and rng.random() < 0.15:
        first, second = _index(rng, counters), _index(rng, counters)
        on_data = f"{_element(rng, counters)} > {_element(rng, counters)}"
        test = rng.choice(
            [f"{first} < {second}", f"{first} != {second}", f"{first} % 2 == 0", on_data]
        )
        lines = [f"{margin}if {test}:", *_statement(rng, counters, indent + 1)]
        return lines + (
            [f"{margin}else:", *_statement(rng, counters, indent + 1)] * rng.randint(0, 1)
        )
    target, first, second = (_element(rng, counters) for _ in range(3))
    forms = [
        f"{target} += 0.1 * {first} * {second}",
        f"{target} -= 0.01 * {first}",
        f"{target} = 0.5 * ({first} + {second})",
        f"{target} = max({target}, {first})",
        f"{target} = {first} * c + {rng.choice(counters)} / 16",
    ]
    return [margin + rng.choice(forms)]


def _element(rng, counters):
    name = rng.choice("AAABBBxywst")
    indices = [_index(rng, counters) for _ in range(2 if name.isupper() else 1)]
    return name if name in "st" else f"{name}[{', '.join(indices)}]"


def _index(rng, counters):
    first, second = rng.choice(counters), rng.choice(counters)
    unusual = [f"{first} - {second}", f"({first} + 1) % 6", f"{first} // 2", f"11 - {first}", "3"]
    return rng.choice([first] * 12 + [f"{first} + 1", f"{first} - 1"] * 2 + unusual)


def with_random_change(nests, rng):
    """Changes one loop without regard to dependences, so that only the planner stands in the way."""
    loops = list(moves.loops_in(nests))
    if not loops:
        return nests
    path, loop = rng.choice(loops)
    child, rows = loop.only_child, dict(loop.rows)
    name = rng.choice(list(rows))
    backwards = tuple((n, Row(tuple(-c for c in r.coefficients))) for n, r in loop.rows)
    shifted = rows | {name: rows[name]._replace(shift=rng.randint(-2, 2))}
    changes = [
        replace(loop, kind=rng.choice(list(Kind))),
        replace(loop, unroll=rng.choice([2, 3, 4])),
        replace(loop, rows=backwards),
        replace(loop, rows=tuple(shifted.items())),
        replace(loop, body=tuple(rng.sample(loop.body, len(loop.body)))),
        replace(
            loop, step=rng.randint(2, 5), kind=rng.choice(list(Kind)[:2]), unroll=1, body=(loop,)
        ),
    ]
    if child:
        changes += [replace(child, body=(replace(loop, body=child.body),))] * 2
    return moves.spliced(nests, path, 1, (rng.choice(changes),))
