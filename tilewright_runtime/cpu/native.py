"""Puts machine code into this process, and loads the native runtime from this folder's `.ll` files."""

import ctypes
import functools
import itertools
import os
import string
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from importlib import resources
from typing import Any, NamedTuple

from llvmlite import binding

from tilewright_runtime.cpu.machine_code import compile_object, new_machine
from tilewright_runtime.cpu.openmp import find_openmp, function_address
from tilewright_runtime.forks import postponing_forks
from tilewright_runtime.machine import host_architecture
from tilewright_runtime.tensors import MAX_RANK

_METH_FASTCALL = 0x80  # CPython's flag for a function that takes its arguments as a C array
_EXPORTS = (
    "tw_call", "tw_parallel_for", "tw_start_team", "tw_thread_number", "tw_clock", "tw_backoff",
    "tw_small_until", "tw_run_sequence",
)  # fmt: skip
_SOURCES = ("call.ll", "parallel.ll", "sequence.ll")
_PYTHON_FUNCTIONS = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyBool_FromLong")

# These figures say when parallel loops use fewer threads on a busy machine; see parallel.ll.
_STALLS = {
    "shortest_stall_ns": 300_000,  # waking a sleeping thread on an idle core takes less
    "longest_stall_ns": 25_000_000,  # more is a suspended process, not a scheduler's slice
    "backoff": 5,  # so that stalls take at most a fifth of the time
    "credit_ns": 10_000_000,  # taken off a first pause, so that a lone stall of 2 ms changes nothing
}


@functools.cache
def _linker() -> Any:
    """Gives the one linker of this process.

    JITLink keeps an object's sections together, as the small code model needs. MCJIT does not.
    """
    return binding.create_lljit_compiler(new_machine(host_architecture()), use_jit_link=True)


class LoadedObject:
    """An object file that is linked into this process. It is callable for as long as this lives."""

    _numbers = itertools.count()

    def __init__(
        self,
        code: bytes,
        exports: Iterable[str],
        imports: Mapping[str, int] | None = None,
        more: Iterable[bytes] = (),
    ) -> None:
        """Links `code`, together with any `more` object files that it calls into."""
        self.code = code
        library = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for other in more:
            library.add_object_img(other)
        for symbol in exports:
            library.export_symbol(symbol)
        for symbol, address in (imports or {}).items():
            library.import_symbol(symbol, address)
        self._linked = library.link(_linker(), f"tilewright{next(self._numbers)}")

    def address(self, symbol: str) -> int:
        return int(self._linked[symbol])


class _MethodDef(ctypes.Structure):
    """CPython's `PyMethodDef`, which describes a built-in function."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _runtime_text() -> str:
    """Gives the `.ll` files as one module, with their placeholders filled in."""
    folder = resources.files(__package__)
    text = "\n".join((folder / name).read_text() for name in _SOURCES)
    header_words = object.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
    return string.Template(text).substitute(
        _STALLS,
        object_words=header_words,
        type_word=header_words - 1,  # a Python object's header ends with its type
        max_rank=MAX_RANK,
        monotonic_clock=time.CLOCK_MONOTONIC,
    )


class RuntimeCode(NamedTuple):
    """The runtime as an object file. A saved model carries one, so that loading it compiles nothing."""

    text_checksum: int  # of its LLVM text, which differs between releases and builds of Python
    code: bytes


class Runtime:
    """The runtime is the native code that all kernels share.

    `call` is the built-in function of call.ll, and `parallel_for` and `run_sequence` are the
    addresses of the functions in parallel.ll and sequence.ll. Without a usable OpenMP library,
    parallel loops run on the caller's thread.
    """

    def __init__(self, stored: RuntimeCode | None = None) -> None:
        """Compiles the runtime, unless `stored` is what this process would compile."""
        imports = {
            name: function_address(getattr(ctypes.pythonapi, name)) for name in _PYTHON_FUNCTIONS
        }
        text = _runtime_text()
        checksum = zlib.crc32(text.encode())
        if stored is None or stored.text_checksum != checksum:
            stored = RuntimeCode(checksum, compile_object(text, host_architecture()))
        self.compiled = stored
        self._code = LoadedObject(stored.code, _EXPORTS, imports)
        self.parallel_for = self._code.address("tw_parallel_for")
        self.run_sequence = self._code.address("tw_run_sequence")

        # A built-in function costs tens of nanoseconds to call; ctypes costs a microsecond.
        self._definition = _MethodDef(b"call", self._code.address("tw_call"), _METH_FASTCALL, None)
        new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        create = new_function(("PyCFunction_NewEx", ctypes.pythonapi))
        self.call: Callable[..., bool] = create(ctypes.addressof(self._definition), None, None)

        self._set("tw_clock", function_address(ctypes.CDLL(None).clock_gettime))
        self.openmp = find_openmp()
        if self.openmp and not self.openmp.is_inherited():
            self._set("tw_thread_number", self.openmp.thread_number)
            self._set("tw_start_team", self.openmp.start_team)
            # A forked child has none of the pool's threads, and would wait for them for ever.
            os.register_at_fork(after_in_child=lambda: self._set("tw_start_team", 0))

    def keep_whole_teams(self) -> None:
        """Stops parallel loops from using fewer threads after a stall, for a process that times them."""
        self._set("tw_backoff", 0)
        self._set("tw_small_until", 0)

    def _set(self, symbol: str, value: int) -> None:
        """Writes a global variable of the native code."""
        ctypes.c_void_p.from_address(self._code.address(symbol)).value = value


_lock = threading.Lock()
_loaded: list[Runtime] = []


def runtime(stored: RuntimeCode | None = None) -> Runtime:
    """Gives this process's runtime. Its first use loads the `stored` one if it can, or compiles it."""
    if not _loaded:
        with postponing_forks(), _lock:
            if not _loaded:
                _loaded.append(Runtime(stored))
    return _loaded[0]
