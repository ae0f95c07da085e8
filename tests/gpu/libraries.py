"""Builds CUDA text into a library for the stand-in. It outlives the stand-in, which each test loads anew."""

import ctypes
import functools
import tempfile
from pathlib import Path

from tests.gpu.emulation import compile_for_host, runtime_object


@functools.cache
def shared_library(text):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernels.so"
        options = ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", path]
        compile_for_host(
            *options, runtime_object(), "-xc++", "-", text=f'#include "emulator.h"\n{text}'
        )
        return ctypes.PyDLL(str(path))  # with the GIL, as the emulator has one state
