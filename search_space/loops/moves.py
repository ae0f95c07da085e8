"""Small changes to a tree that keep it legal: another size of tile, or another number of copies."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from search_space.loops.style import JAMS, VECTOR_UNROLLS
from search_space.loops.tiling import STEPS
from tensor_ir.loops.tree import Kind, Loop, Node, Product, walk

Path = tuple[int, ...]  # the place of a node in each body from the top
Nodes = tuple[Node, ...]


def loops_in(nodes: Sequence[Node], above: Path = ()) -> Iterator[tuple[Path, Loop]]:
    for place, node in enumerate(nodes):
        if isinstance(node, Loop):
            yield (*above, place), node
            yield from loops_in(node.body, (*above, place))


def spliced(nodes: Nodes, path: Path, count: int, new: Nodes) -> Nodes:
    """Gives the tree with new nodes in place of so many from the end of a path on."""
    place, *deeper = path
    if deeper:
        outer = nodes[place]
        assert isinstance(outer, Loop)
        new, count = (replace(outer, body=spliced(outer.body, tuple(deeper), count, new)),), 1
    return (*nodes[:place], *new, *nodes[place + count :])


def variants(loop: Loop) -> list[Loop]:
    """Gives the loops that differ from this one by a notch or two of one number."""
    if loop.step > 1:
        place = bisect.bisect_left(STEPS, loop.step)
        steps = [step for step in STEPS[max(place - 2, 0) : place + 3] if step != loop.step]
        return [replace(loop, step=step) for step in steps]
    unrolls = VECTOR_UNROLLS if loop.kind is Kind.VECTOR else JAMS[1:] if loop.is_jammed else ()
    return [replace(loop, unroll=unroll) for unroll in unrolls if unroll != loop.unroll]


def resized_together(loop: Loop) -> list[Loop]:
    """Gives the loop with all the tiles directly inside it, and its own, at one new size.

    The tiles of a triangular product must stay alike, or more of them would lie on its diagonal.
    """
    band = [loop]
    while (child := band[-1].only_child) and child.step == loop.step:
        band.append(child)
    if len(band) == 1 or not any(isinstance(node, Product) for node in walk(loop.body)):
        return []
    found = []
    for variant in variants(loop):
        body = band[-1].body
        for own in reversed(band):
            found_loop = replace(own, step=variant.step, body=body)
            body = (found_loop,)
        found.append(found_loop)
    return found
