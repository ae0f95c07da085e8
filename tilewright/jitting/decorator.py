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

from tensor_ir import limits
from tensor_ir.errors import InputError, TuningError, WorkloadError, shown
from tensor_ir.fields import flag
from tensor_ir.loops.source import normal_form
from tensor_ir.loops.statements import NotAffineError, OutOfBoundsError
from tensor_ir.loops.values import DTYPES
from tensor_ir.targets.host_cpu import host_target
from tilewright.jitting.capture import Captured
from tilewright.jitting.compiling import Options, compiled_for
from tilewright.jitting.splitting import count_nests, split
from tilewright.jitting.versions import NumbaFunction, Transformed, UnderNumba, Version
from tilewright.locations import Location
from tilewright_runtime.cpu.functions import DECLINED
from tilewright_runtime.tensors import Tensor
from tuner.budget import Budget

logger = logging.getLogger("tilewright")

# A whole number that shapes the loops is part of the code. One that keeps changing is left to Numba.
_MOST_VALUES = 8
_LARGE_ELEMENTS = 4096  # with arrays this large, Python may run a loop over time
_PYTHON_SCALARS = {bool: "bool", int: "int64", float: "float64"}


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
        return Jitted(Captured.of(plain), options)

    return decorate if function is None else decorate(function)


class Jitted:
    """A jitted function. It has a version for each combination of shapes, dtypes and shaping numbers."""

    def __init__(self, captured: Captured, options: Options, is_part: bool = False) -> None:
        functools.update_wrapper(self, captured.function)
        self.py_func, self._captured, self._options, self._is_part = (
            captured.function,
            captured,
            options,
            is_part,
        )
        self._signature = inspect.signature(captured.function, follow_wrapped=False)
        self._is_variadic = bool(
            captured.function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        )
        self._count = len(captured.parameters)
        self._versions: dict[object, Version] = {}
        self._values = Counter[object]()  # how many versions differ only in their shaping numbers
        self._last: Version | None = None
        self._quick: Callable[[Sequence[Any]], Any] = lambda _: DECLINED
        self._lock = threading.RLock()
        # Numba's threads cannot raise an IndexError, so with checks its `prange` stays serial.
        forks = (
            not options.boundscheck
            and captured.tree is not None
            and "prange" in ast.unparse(captured.tree)
        )
        self._numba = NumbaFunction(
            captured.function, boundscheck=options.boundscheck, parallel=forks
        )

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != self._count:
            if self._is_variadic and named:
                return self.py_func(*arguments, **named)  # Numba takes no **kwargs
            bound = self._signature.bind(*arguments, **named)
            bound.apply_defaults()
            arguments = (*bound.args, *bound.kwargs.values())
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
        kinds = tuple(map(_kind, arguments))
        numbers = tuple(
            x
            for n in self._captured.shaping_places
            if isinstance(x := arguments[n], int | np.integer)
        )
        version = self._versions.get((kinds, numbers)) or self._version_for(
            arguments, kinds, numbers
        )
        self._last = version
        if isinstance(version, Transformed):
            self._quick = version.quick
            result = version.quick(arguments)
            return version(arguments) if result is DECLINED else result
        self._quick = lambda _: DECLINED
        if self._is_part or not self._options.boundscheck:
            return version(arguments)
        written = (arguments[place] for place in self._captured.written_places)
        saved = [(x, x.copy()) for x in written if isinstance(x, np.ndarray) and x.flags.writeable]
        try:
            return version(arguments)
        except IndexError:
            for array, before in saved:
                array[...] = before
            raise

    def _version_for(self, arguments: Sequence[Any], kinds: object, numbers: object) -> Version:
        with self._lock:
            if self._values[kinds] >= _MOST_VALUES:
                reason = f"a whole number in its bounds or indices has had more than {_MOST_VALUES} values"
                return self._versions.setdefault((kinds, None), self._under_numba(reason))
            if (kinds, numbers) not in self._versions:
                self._versions[kinds, numbers] = self._new_version(arguments)
                self._values[kinds] += 1
            return self._versions[kinds, numbers]

    def _new_version(self, arguments: Sequence[Any]) -> Version:
        captured, tree = self._captured, self._captured.tree
        if tree is None:
            return self._under_numba("its source cannot be found, as for a lambda or at a prompt")
        try:
            function = normal_form(tree, captured.outside)
            return Transformed(
                captured,
                compiled_for(function, *self._described(arguments), arguments, self._options),
            )
        except OutOfBoundsError as error:
            raise IndexError(f"in {tree.name}, {error}; nothing was written") from None
        except NotAffineError as error:
            text = linecache.getline(
                captured.function.__code__.co_filename, error.line or 0
            ).strip()
            reason = f"{error}\n    {text}" if text else str(error)
            is_large = any(
                isinstance(x, np.ndarray) and x.size >= _LARGE_ELEMENTS for x in arguments
            )
            if parts := split(tree, captured.parameters, error.line, is_large):
                return _InParts(captured, *parts, reason, self._options)
            return self._under_numba(reason)
        except (WorkloadError, TuningError) as error:
            logger.warning("%s runs under Numba, since it cannot be tuned: %s", tree.name, error)
            return self._under_numba(str(error))

    def _under_numba(self, reason: str) -> Version:
        return UnderNumba(self._numba, reason)

    def _described(self, arguments: Sequence[Any]) -> tuple[list[Tensor], dict[str, int]]:
        """Gives the arrays and run-time scalars of a call, and the numbers that shape its loops."""
        tensors, fixed = [], {}
        for place, (name, x) in enumerate(zip(self._captured.parameters, arguments, strict=True)):
            dtype = (
                x.dtype.name
                if isinstance(x, np.ndarray | np.generic)
                else _PYTHON_SCALARS.get(type(x))
            )
            shape = x.shape if isinstance(x, np.ndarray) else ()
            is_usual = not isinstance(x, np.ndarray) or (
                x.ndim and x.size and x.dtype.isnative and type(x) in (np.ndarray, np.memmap)
            )
            if (
                isinstance(x, int | np.integer)
                and dtype != "bool"
                and place in self._captured.shaping_places
            ):
                fixed[name] = int(x)
            elif dtype in DTYPES and is_usual and len(shape) <= limits.RANK:
                tensors.append(Tensor(name, shape, dtype))
            else:
                kind = (
                    f"{type(x).__name__} of {x.dtype}{list(shape)}"
                    if isinstance(x, np.ndarray)
                    else type(x).__name__
                )
                raise NotAffineError(
                    f"the argument {name} is a {kind}, and only numbers and arrays of {', '.join(DTYPES)} are tuned"
                )
        return tensors, fixed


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


def _kind(argument: Any) -> object:
    """Gives what a version depends on, of an argument."""
    if isinstance(argument, np.ndarray):
        return argument.shape, argument.dtype, type(argument)
    return type(argument)
