"""Runs one of Numba's own kernels that won a search, and lets Numba keep its code between processes.

Numba caches only what it finds in a file, so the normal form is written to one.
"""

import hashlib
import importlib.util
import itertools
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np

from codegen.loops.numba_kernels import OPTIONS, numba_kernel, standalone_source
from tilewright.locations import cache_location
from tilewright_runtime.cpu.functions import DECLINED, FunctionSignature


class CheckedKernel:
    """Numba's kernel behind checks of our own, since it was proved safe for just these shapes."""

    def __init__(self, signature: FunctionSignature, source: str, kind: str) -> None:
        try:
            self._kernel = _cached_kernel(source, kind)
        except (OSError, RuntimeError):  # the cache's folder cannot be written
            self._kernel = numba_kernel(source, kind)
        names = signature.parameters
        self._tensors = [
            (names.index(t.name), t)
            for t in signature.inputs + signature.outputs
            if t.name in names
        ]
        self._fixed = [(names.index(name), value) for name, value in signature.fixed]
        arrays = [
            (place, tensor in signature.outputs) for place, tensor in self._tensors if tensor.shape
        ]
        pairs = itertools.combinations(arrays, 2) if kind == "parallel" else ()
        self._apart = [(first[0], second[0]) for first, second in pairs if first[1] or second[1]]
        self._is_compiled = False

    def __call__(self, arguments: Sequence[Any]) -> Any:
        for place, value in self._fixed:
            if not isinstance(arguments[place], int | np.integer) or arguments[place] != value:
                return DECLINED
        for place, tensor in self._tensors:
            given = arguments[place]
            if not tensor.shape:
                if not isinstance(given, int | float | np.generic):
                    return DECLINED
            elif not (
                type(given) is np.ndarray
                and given.shape == tensor.shape
                and given.dtype == tensor.array_dtype
                and given.flags.c_contiguous
            ):
                return DECLINED
        if any(np.may_share_memory(arguments[a], arguments[b]) for a, b in self._apart):
            return DECLINED
        if not self._is_compiled:
            with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
                self._kernel.compile(tuple(map(numba.typeof, arguments)))
            self._is_compiled = True
        return self._kernel(*arguments)


def _cached_kernel(source: str, kind: str) -> Any:
    text = standalone_source(source)
    name = f"tilewright_{kind}_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    path = cache_location() / "numba" / f"{name}.py"
    if not path.exists() or path.read_bytes() != text.encode():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(text.encode())
        Path(file.name).replace(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return numba.njit(module.loops, cache=True, **OPTIONS[kind])
