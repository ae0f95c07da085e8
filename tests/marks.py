"""Marks that share one test's cases between `make test` and `make test-slow`."""

import pytest


def slow_after(count, cases):
    """Gives the cases for `parametrize`, with all but the first `count` marked as slow."""
    return [
        pytest.param(case, marks=[] if number < count else [pytest.mark.slow])
        for number, case in enumerate(cases)
    ]
