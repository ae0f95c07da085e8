"""Finds the steps of a formula that cost less than they seem to, since they belong to words and blocks."""

import functools

from tensor_ir.expression import NIBBLE, NIBBLES, SIGNED_NIBBLE, WORD, Read
from tensor_ir.plan.formula import Apply, Formula

_OPERATIONS_PER_PART = 1.5  # to narrow a computed part, and to put it in its place


@functools.lru_cache(maxsize=4096)
def outer_steps(formula: Formula) -> frozenset[int]:
    """Gives the steps that lie outside the inner sum, and so run once for a whole block."""
    if formula.inner_sum is None:
        return frozenset()
    return frozenset(formula.needed_for((len(formula.steps) - 1,)))


def shift_steps(formula: Formula) -> frozenset[int]:
    """Gives the steps that say which nibble of a word is meant. In an unrolled tile they are constants."""
    calls = (step for step in formula.steps if isinstance(step, Apply))
    unpacking = (call for call in calls if call.function in (NIBBLE, NIBBLES, SIGNED_NIBBLE))
    numbers = (formula.needed_for(call.arguments[1:]) for call in unpacking)
    return frozenset(
        n
        for own in numbers
        if not any(isinstance(formula.steps[n], Read) for n in own)
        for n in own
    )


@functools.lru_cache(maxsize=4096)
def _runs(formula: Formula) -> dict[Read, list[int]]:
    """Gives, for each read in a word's first part, its neighbours in the others. One load takes them all."""
    positions, runs = {step: n for n, step in enumerate(formula.steps)}, {}
    for word in (s for s in formula.steps if isinstance(s, Apply) and s.function == WORD):
        first = (formula.steps[number] for number in formula.needed_for(word.arguments[:1]))
        for read in (step for step in first if isinstance(step, Read) and step.indices):
            *row, last = read.indices
            others = (
                Read(read.tensor, (*row, last + n), read.border, read.fill)
                for n in range(1, len(word.arguments))
            )
            if (
                len(found := [positions[r] for r in others if r in positions])
                == len(word.arguments) - 1
            ):
                runs[read] = found
    return runs


@functools.lru_cache(maxsize=4096)
def later_parts(formula: Formula) -> frozenset[int]:
    """Gives the reads that are loaded together with a neighbour before them."""
    return frozenset(number for others in _runs(formula).values() for number in others)


def run_length(formula: Formula, read: Read) -> int:
    """Gives the number of neighbours that are loaded when this read is."""
    return 1 + len(_runs(formula).get(read, ()))


def word_operations(formula: Formula, word: Apply) -> float:
    """Counts the operations that make a word of its parts. Plain neighbours need at most a widening."""
    first = formula.steps[word.arguments[0]]
    is_plain = isinstance(first, Read) and first in _runs(formula)
    return 0 if is_plain else _OPERATIONS_PER_PART * len(word.arguments)
