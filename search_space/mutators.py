"""Mutators, which turn a schedule into a related one, and how one is drawn from a table.

A mutator is a function that takes a `Parent` and a random generator. It gives a changed sketch, or
None if it has nothing to offer for this parent, and then another mutator is drawn. It need not care
whether the result is legal.

A move is a smaller thing: it lists all the variants of one nest's draft that differ in one respect.
Mutation draws a variant, and the descent at the end of a search tries them all.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from search_space.sketch import Sketch

SketchT = TypeVar("SketchT", bound=Sketch[Any])
ContextT = TypeVar("ContextT")
_Item = TypeVar("_Item")

Move: TypeAlias = Callable[[Any, Any], Iterable[Any]]  # from a draft and its context, to drafts

_SECOND_MOVE_CHANCE = 0.35


class Parent(NamedTuple, Generic[SketchT, ContextT]):
    """The schedule that is being mutated, and the nest of it that was drawn to be changed."""

    sketch: SketchT
    stage: str
    context: ContextT  # what the backend's rules know about that nest


Mutator: TypeAlias = Callable[[Parent[Any, Any], random.Random], Sketch[Any] | None]


def in_weighted_order(weights: Mapping[_Item, float], rng: random.Random) -> Iterator[_Item]:
    """Draws the entries of a table one by one, without repeats, each as likely as its weight."""
    left = dict(weights)
    while left:
        (item,) = rng.choices(list(left), list(left.values()))
        del left[item]
        yield item


def with_moves(
    parent: Parent[SketchT, Any], moves: Mapping[Move, float], rng: random.Random
) -> SketchT:
    """Makes one move on the parent's nest, and sometimes a second."""
    draft = parent.sketch.drafts[parent.stage]
    for _ in range(2 if rng.random() < _SECOND_MOVE_CHANCE else 1):
        for move in in_weighted_order(moves, rng):
            if variants := list(move(draft, parent.context)):
                draft = rng.choice(variants)
                break
    return parent.sketch.with_draft(parent.stage, draft)
