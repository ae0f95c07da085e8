"""`jit`, and the function that it gives."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import logging
import textwrap
import threading
import types
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from tensor_ir.errors import InputError, TuningError, WorkloadError, shown
from tensor_ir.fields import flag
from tensor_ir.loops.source import normal_form
from tensor_ir.loops.statements import NotAffineError, OutOfBoundsError
from tensor_ir.targets.host_cpu import host_target
from tilewright.jitting.arguments import Binder, kinds_of, shaping_numbers, tensor_for
from tilewright.jitting.capture import Captured
from tilewright.jitting.compiling import Options, compiled_for
from tilewright.jitting.splitting import count_nests, split
from tilewright.jitting.versions import NumbaFunction, Transformed, UnderNumba, Version
from tilewright.locations import Location
from tilewright_runtime.cpu.functions import DECLINED
from tuner.budget import Budget

logger = logging.getLogger("tilewright")

# Shapes, and whole numbers that shape the loops, are part of the code. Calls in which they keep changing
# are left to Numba.
_MOST_VALUES, _MOST_VERSIONS = 8, 32
_LARGE_ELEMENTS = 4096  # with arrays this large, Python may run a loop over time


@overload
def jit(
    function: Callable[..., Any], /, seconds: float | None = None, **options: Any
) -> Jitted: ...
@overload
def jit(
    *, seconds: float | None = None, **options: Any
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    seconds: float | None = None,
    *,
    threads: int | None = None,
    db: Location | None = None,
    boundscheck: bool = True,
) -> Any:
    """Compiles a function of plain loops over NumPy arrays. It is used as `@jit` or `@jit(seconds=10)`.

    With `seconds`, the first call with new shapes tunes for so long on copies of its arguments, unless the
    database has a result. Without, it takes the stored or a predicted schedule. What is not affine runs under
    Numba. There `boundscheck` costs a copy of the written arrays, so that an IndexError can undo the call.
    """
    budget = None if seconds is None else Budget.parse(seconds).seconds
    host_target().with_threads(threads)  # which checks them
    options = Options(budget, threads, db, flag("boundscheck", boundscheck, InputError))

    def decorate(given: Callable[..., Any]) -> Jitted:
        plain = getattr(given, "py_func", given)  # as of a function that Numba has decorated
        if not isinstance(plain, types.FunctionType):
            raise InputError(
                f"jit takes a Python function, not {shown(given)}; give seconds by name"
            )
        if plain.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise InputError(
                f"jit cannot take {plain.__name__}, which has *args or **kwargs; name each argument"
            )
        return Jitted(Captured.of(plain), options)

    return decorate if function is None else decorate(function)


class Jitted:
    """A jitted function. It has a version for each combination of shapes, dtypes and shaping numbers."""

    def __init__(self, captured: Captured, options: Options, is_part: bool = False) -> None:
        functools.update_wrapper(self, captured.function)
        self.py_func, self._captured, self._options = captured.function, captured, options
        self._undoes = options.boundscheck and not is_part  # a part leaves that to its function
        self._count, self._in_order = len(captured.parameters), Binder(captured.function)
        self._versions: dict[object, Version] = {}
        self._values = Counter[object]()  # how many versions differ only in their shaping numbers
        self._last: Version | None = None
        self._quick: Callable[[Sequence[Any]], Any] = _decline
        self._lock = threading.RLock()
        # Numba's threads cannot raise an IndexError, so with checks its `prange` stays serial.
        has_prange = captured.tree is not None and "prange" in ast.unparse(captured.tree)
        checks = options.boundscheck
        self._numba = NumbaFunction(
            self.py_func, boundscheck=checks, parallel=has_prange and not checks
        )

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != self._count:
            arguments = self._in_order(arguments, named)
        result = self._quick(arguments)
        return self._call_slowly(arguments) if result is DECLINED else result

    def report(self) -> str:
        """Says how the last call ran: the transformed nest, or the line that kept it with Numba and why."""
        return f"{self.py_func.__name__}: {self._last.report() if self._last else 'not called yet'}"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name where it has replaced its function, as a decorator does."""
        if self.py_func.__globals__.get(self.py_func.__qualname__) is self:
            return str(self.py_func.__qualname__)
        return functools.partial(jit, **self._options._asdict()), (self.py_func,)

    def _call_slowly(self, arguments: Sequence[Any]) -> Any:
        fixed = shaping_numbers(self._captured, arguments)
        key = kinds_of(arguments), *fixed.values()
        self._last = version = self._versions.get(key) or self._version_for(key, arguments, fixed)
        if isinstance(version, Transformed):
            self._quick = version.quick
            result = version.quick(arguments)
            return version(arguments) if result is DECLINED else result
        self._quick = _decline
        written = (arguments[place] for place in self._captured.written_places if self._undoes)
        saved = [(x, x.copy()) for x in written if isinstance(x, np.ndarray) and x.flags.writeable]
        try:
            return version(arguments)
        except IndexError:
            for array, before in saved:
                array[...] = before
            raise

    def _version_for(
        self, key: tuple[object, ...], arguments: Sequence[Any], fixed: dict[str, int]
    ) -> Version:
        with self._lock:
            if key in self._versions:  # another thread has just made it
                return self._versions[key]
            if self._values[key[0]] >= _MOST_VALUES:
                return UnderNumba(
                    self._numba, f"{' or '.join(fixed)} has had more than {_MOST_VALUES} values"
                )
            if len(self._versions) >= _MOST_VERSIONS:
                return UnderNumba(
                    self._numba, f"it has been called with more than {_MOST_VERSIONS} shapes"
                )
            self._versions[key] = version = self._new_version(arguments, fixed)
            self._values[key[0]] += 1
            return version

    def _new_version(self, arguments: Sequence[Any], fixed: dict[str, int]) -> Version:
        captured, tree = self._captured, self._captured.tree
        if tree is None:
            return UnderNumba(
                self._numba, "its source cannot be found, as for a lambda or at a prompt"
            )
        try:
            function, named = (
                normal_form(tree, captured.outside),
                zip(captured.parameters, arguments, strict=True),
            )
            tensors = [tensor_for(name, argument) for name, argument in named if name not in fixed]
            return Transformed(
                captured, compiled_for(function, tensors, fixed, arguments, self._options)
            )
        except OutOfBoundsError as error:
            raise IndexError(f"in {tree.name}, {error}; nothing was written") from None
        except NotAffineError as error:
            return self._not_affine(tree, error, arguments)
        except (WorkloadError, TuningError, OSError) as error:
            logger.warning("%s runs under Numba, since it cannot be tuned: %s", tree.name, error)
            return UnderNumba(self._numba, str(error))

    def _not_affine(
        self, tree: ast.FunctionDef, error: NotAffineError, arguments: Sequence[Any]
    ) -> Version:
        text = linecache.getline(self.py_func.__code__.co_filename, error.line or 0).strip()
        reason = f"{error}\n    {text}" if text else str(error)
        is_large = any(isinstance(x, np.ndarray) and x.size >= _LARGE_ELEMENTS for x in arguments)
        if parts := split(tree, self._captured.parameters, error.line, is_large):
            return _InParts(self._captured, *parts, reason, self._options)
        return UnderNumba(self._numba, reason)


class _InParts:
    """A version whose parts are jitted functions of their own."""

    def __init__(
        self,
        captured: Captured,
        glue: ast.FunctionDef,
        parts: list[ast.FunctionDef],
        reason: str,
        options: Options,
    ) -> None:
        nests, self._reason, self._parts = sum(count_nests(part.body) for part in parts), reason, {}
        for part in parts:
            seconds = options.seconds and options.seconds * max(count_nests(part.body), 1) / max(
                nests, 1
            )
            self._parts[part.name] = Jitted(
                captured.defining(part), options._replace(seconds=seconds), is_part=True
            )
        self._glue = captured.defining(glue, self._parts).function

    def __call__(self, arguments: Sequence[Any]) -> Any:
        return self._glue(*arguments)

    def report(self) -> str:
        parts = (textwrap.indent(part.report(), "  ") for part in self._parts.values())
        return "\n".join([f"runs in parts, with Python between them: {self._reason}", *parts])


def _decline(_: Sequence[Any]) -> Any:
    return DECLINED
