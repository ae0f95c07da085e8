"""Our C export, built as its heading says. `source` is a compiler's name, a colon and the file."""

import ctypes
import functools
import subprocess

import numpy as np

from benchmarks.cases import Case
from benchmarks.contenders import Variants

_ROOM_BYTES = 2**28  # more than any kernel's; untouched pages cost nothing


def variants(case: Case, threads: int, source: str) -> Variants:
    compiler, _, path = source.partition(":")
    subprocess.run(
        [compiler, "-O2", "-fopenmp", "-shared", "-fPIC", path, "-o", f"{path}.{compiler}", "-lm"],
        check=True,
    )
    library, inputs, out = ctypes.CDLL(f"{path}.{compiler}"), case.inputs(), case.new_output()
    memory = [np.empty(_ROOM_BYTES, np.uint8) for _ in range(2)]
    constants = [inputs[tensor.name] for tensor in case.workload.inputs if tensor.constant]
    library.kernel_pack(*(ctypes.c_void_p(array.ctypes.data) for array in (*constants, *memory)))
    arrays = *inputs.values(), out, *memory
    run = functools.partial(
        library.kernel_run, *(ctypes.c_void_p(array.ctypes.data) for array in arrays)
    )
    yield lambda: (run(), arrays)[1][-3]
