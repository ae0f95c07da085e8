"""Keeps results for later: in a `cached_property`, or in a `Memo` under a key that the caller makes.

This `cached_property` is without the lock that Python 3.11 takes. Planning would pay for that lock
thousands of times. It is also one lock for all instances, so a child that is forked while another
thread holds it would wait for ever.
"""

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

__all__ = ["Memo", "cached_property"]

T = TypeVar("T")


class Memo(Generic[T]):
    """A memo keeps the `size` most recent results of work whose arguments would make poor keys."""

    def __init__(self, size: int) -> None:
        self._cell: Callable[[Hashable], list[T]] = functools.lru_cache(size)(lambda _: [])

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Gives the result under a key, which must hold all that `compute` depends on."""
        cell = self._cell(key)
        if not cell:
            cell.append(compute())
        return cell[0]


if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """A property that is computed on first use. Two threads that race may both compute it."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self._name = compute, compute.__name__
            self.__doc__ = compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self._name] = self._compute(instance)
            return value
