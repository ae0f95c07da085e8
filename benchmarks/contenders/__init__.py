"""Each library's way to compute a case.

A module here has `variants(case, threads, source)`, which yields calls that return the result. Peers
get preallocated outputs and constant weights where they take them, and their fastest variant counts.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Variants: TypeAlias = Iterator[Callable[[], Any]]
