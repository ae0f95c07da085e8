"""Writes what a C export needs for run-time sizes: their parameters, and the test that they are valid."""

import re
from collections.abc import Mapping

from tilewright_runtime.sizes import Dim, Size
from tilewright_runtime.sizing import Sizing


def size_parameters(names: Mapping[str, str]) -> dict[str, str]:
    """Gives a parameter for each dim by its id, such as `size_tokens`. `names` has the user's names."""
    plain = re.compile(r"[A-Za-z_]\w{0,59}", re.ASCII)
    return {
        dim: f"size_{name if plain.fullmatch(name) else number}"
        for number, (dim, name) in enumerate(names.items())
    }


def formula(size: int, parameters: Mapping[str, str]) -> str:
    """Writes a number or a size as a C expression."""
    if not isinstance(size, Size):
        return f"{size}ll"
    terms = []
    for factors, scale in size.terms:
        written = (
            parameters[f.name] if isinstance(f, Dim) else _quotient(f.dividend, f.by, parameters)
            for f in factors
        )
        terms.append(" * ".join([f"{scale}ll", *written]).removeprefix("1ll * "))
    return f"({' + '.join(terms)})" if len(terms) > 1 else terms[0]


def _quotient(dividend: Size, by: int, parameters: Mapping[str, str]) -> str:
    """C rounds towards zero, so whole multiples are added until the dividend cannot be negative."""
    lift = max(0, -(dividend.least // by))
    return f"(({formula(dividend + lift * by, parameters)}) / {by} - {lift})"


def requirements(sizing: Sizing, parameters: Mapping[str, str]) -> list[str]:
    """Writes the tests that all hold for valid sizes, the ranges first."""
    tests = [f"{a} <= {parameters[n]} && {parameters[n]} <= {b}" for n, a, b in sizing.dims]
    sides = ((formula(side, parameters) for side in own[:2]) for own in sizing.conditions)
    return tests + [" <= ".join(pair) for pair in sides]


def refusal(sizing: Sizing, parameters: Mapping[str, str], status: int) -> list[str]:
    """Writes the statements that return `status` if the sizes are not valid."""
    return [f"if (!({test})) return {status};" for test in requirements(sizing, parameters)]
