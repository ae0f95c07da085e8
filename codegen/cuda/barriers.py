"""Places a barrier wherever one phase of a block needs another to be over, and nowhere else.

    for k:                            for k:
                                        barrier    the last trip may still be reading
      phase writes panel
      fill the panel                    fill the panel
      phase reads panel                 barrier
      multiply                          multiply

Phases stand only in loops that every thread of the block runs equally often, so no barrier can be
divergent.
"""

from collections.abc import Iterable
from typing import NamedTuple

from codegen.builder import Builder
from codegen.ir import Block, For, Intrinsic, Phase, Statement

BARRIER = Intrinsic((), "barrier")
_NOTHING = Phase(frozenset(), frozenset())


class _Exposed(NamedTuple):
    """Says what some code reads and writes before its first barrier, and after its last."""

    first: Phase
    last: Phase
    has_barrier: bool


def announce(b: Builder, reads: Iterable[str], writes: Iterable[str] = ()) -> None:
    """Says which buffers the block uses next, so that a barrier can be placed if one is needed."""
    b.mark(Phase(frozenset(reads), frozenset(writes)))


def place_barriers(block: Block) -> Block:
    """Gives the block with its phases removed, and with barriers between those that conflict."""
    return _placed(block)[0]


def _conflict(earlier: Phase, later: Phase) -> bool:
    """Tells whether one phase writes a buffer that the other reads."""
    return bool(earlier.writes & later.reads or earlier.reads & later.writes)


def _both(one: Phase, other: Phase) -> Phase:
    return Phase(one.reads | other.reads, one.writes | other.writes)


def _placed(block: Block) -> tuple[Block, _Exposed]:
    """Places the barriers inside a block, and says what it leaves exposed to the code around it."""
    statements: list[Statement] = []
    first, pending, has_barrier = _NOTHING, _NOTHING, False
    for statement in block.statements:
        if isinstance(statement, For):
            body, exposed = _placed(statement.body)
            if _conflict(exposed.last, exposed.first):  # from one trip to the next
                body.statements.insert(0, BARRIER)
                exposed = _Exposed(_NOTHING, exposed.last, True)
            statement = statement._replace(body=body)
        elif isinstance(statement, Phase):
            exposed = _Exposed(statement, statement, False)
        elif isinstance(statement, Intrinsic) and statement.name == BARRIER.name:
            exposed = _Exposed(_NOTHING, _NOTHING, True)
        else:
            statements.append(statement)
            continue
        if _conflict(pending, exposed.first):
            statements.append(BARRIER)
            pending, has_barrier = _NOTHING, True
        if not has_barrier:
            first = _both(first, exposed.first)
        pending = exposed.last if exposed.has_barrier else _both(pending, exposed.last)
        has_barrier |= exposed.has_barrier
        if not isinstance(statement, Phase):
            statements.append(statement)
    return Block(statements, block.yields), _Exposed(first, pending, has_barrier)
