"""The preferences by which a tree is grown."""

from __future__ import annotations

import random
from typing import NamedTuple

JAMS = (1, 2, 3, 4, 6, 8)
VECTOR_UNROLLS = (1, 2, 4)


class Style(NamedTuple):
    """A style says what to do wherever it is legal. `noise` is the chance of each choice going otherwise."""

    fuses: bool = True
    tiles: bool = False
    hands_over: bool = True  # products to the tensor generator
    jam: int = 1
    noise: float = 0.0
    forks: bool = True  # whether it uses threads

    @staticmethod
    def drawn(rng: random.Random) -> Style:
        fuses, tiles, hands_over = (rng.random() < chance for chance in (0.7, 0.5, 0.85))
        return Style(
            fuses,
            tiles,
            hands_over,
            rng.choice((1, *JAMS)),
            rng.choice((0, 0.1, 0.25)),
            rng.random() < 0.9,
        )


USUAL_STYLES = (
    *(
        Style(fuses, tiles, jam=jam)
        for fuses in (True, False)
        for tiles in (False, True)
        for jam in (1, 4)
    ),
    Style(forks=False),
)
