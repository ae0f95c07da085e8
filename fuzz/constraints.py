"""The constraints of a parameter study. An input has one on each line."""

import random

from fuzz.mutations import with_other_number, with_wrapped_operand
from tensor_ir.errors import InputError
from tuner.parameters.constraints import parse_constraint
from tuner.parameters.space import ParameterSpace

_VALUES: dict[str, list[object]] = {
    "x": [-3, 0, 1, 64, 2**62],
    "y": [0.0, -0.5, 2.0, 1e300],
    "flag": [False, True],
    "mode": ["fast", "", None, (1, 2)],
}
_CONSTRAINTS = (
    "x * y <= 1024",
    "x % 32 == 0 or not flag",
    "mode in ('fast', None) and 0 <= x < 100",
    "max(x, 2) ** 2 // min([3, 4]) != abs(-y)\nx / 2 > -1",
    "(x if flag else y) - 1 not in [1, 2.5]",
)
_TEMPLATES = (
    "(@ ** ?)", "(? ** @)", "(@ * ?)", "(@ ** 64)", "(@ // ?)", "(@ % ?)", "(@ / ?)", "(-@)",
    "(not @)", "(0 <= @ < 9)", "(-1 < @ <= 1 != ?)", "min(@)", "max(@, ?)", "abs(@)", "(@,)", "[]",
    "(@ in ?)", "(? if @ else 0)", "(@ and ?)", "(@ or ?)", "f(@)", "(@).real",
)  # fmt: skip
_DRAWS = 8
WORDS = [*_VALUES, " and ", " or ", "not ", " in ", " if ", " else ", "min(", "max(", "abs(", "**"]


def seeds() -> list[bytes]:
    return [text.encode() for text in _CONSTRAINTS]


def mutate(data: bytes, rng: random.Random) -> bytes:
    text = data.decode(errors="replace")
    if rng.random() < 0.25:
        return with_other_number(text, rng).encode()
    return with_wrapped_operand(text, _TEMPLATES, rng).encode()


def check(data: bytes) -> None:
    texts = data.decode(errors="replace").split("\n")
    constraints = [parse_constraint(text, _VALUES) for text in texts]
    rng = random.Random(0)
    configs = [
        {name: rng.choice(values) for name, values in _VALUES.items()} for _ in range(_DRAWS)
    ]
    if not [config for config in configs if all(one.holds(config) for one in constraints)]:
        # A space would search for seconds before it says the same.
        raise InputError("no configuration that was drawn meets the constraints")
    space = ParameterSpace(_VALUES, texts)
    for point in (*space.seeds(), *space.neighbours(space.seeds()[0], rng)):
        assert space.point(space.config(point)) == point
