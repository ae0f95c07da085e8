"""Runs an export in its real consumer. Each function gives a call from input arrays to output arrays."""

import ctypes
import importlib.util
import subprocess
import sys

import numpy as np

from tests.building import require_module, require_program
from tilewright_runtime.cpu.loader import aligned_bytes
from tilewright_runtime.cpu.machine_code import compile_object
from tilewright_runtime.cpu.native import LoadedObject

STRICT = ["-Wall", "-Wextra", "-Werror", "-O2"]


def check_call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, (done.stdout + done.stderr)[:3000]
    return done.stdout


def imported(text, folder):
    (path := folder / "exported.py").write_text(text)
    spec = importlib.util.spec_from_file_location(f"exported_{folder.name}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def misaligned(array):
    """A copy at an odd address."""
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def in_c(subject, text, folder, compiler="gcc", flags=("-fopenmp",)):
    (folder / "kernel.c").write_text(text)
    path = folder / f"kernel{len(list(folder.iterdir()))}.so"  # a loaded name is not loaded again
    check_call(
        require_program(compiler),
        *STRICT,
        *flags,
        "-shared",
        "-fPIC",
        folder / "kernel.c",
        "-o",
        path,
        "-lm",
    )
    library, plan = ctypes.CDLL(str(path)), subject.plan
    assert library[f"{subject.prefix}_supported"]()

    def call(*inputs):
        outputs = [np.zeros(t.shape, t.array_dtype) for t in subject.workload.outputs]
        arrays = dict(zip(subject.parameters, map(misaligned, [*inputs, *outputs]), strict=True))
        memory = [
            misaligned(np.full(n + 64, 255, np.uint8))
            for n in (plan.memory.packed_bytes, plan.scratch_bytes)
        ]
        for function, names in (("pack", subject.packed_from), ("run", arrays)):
            pointers = (
                ctypes.c_void_p(array.ctypes.data) for array in (*map(arrays.get, names), *memory)
            )
            library[f"{subject.prefix}_{function}"](*pointers)
        return [arrays[name].copy() for name in subject.names("out")]

    return call


def in_llvm(subject, text, folder):
    """The table is the inputs, the outputs, the packed constants and the scratch, in that order."""
    plan, entries = subject.plan, ("tw_bind", "tw_run")
    code = LoadedObject(compile_object(text, plan.target.architecture), entries)
    four_words = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
    run_tasks = four_words(lambda body, table, count, _: four_words(body)(table, 0, 0, count))

    def call(*inputs):
        outputs = [np.zeros(t.shape, t.array_dtype) for t in subject.workload.outputs]
        memory = [aligned_bytes(n) for n in (plan.memory.packed_bytes, plan.scratch_bytes)]
        table = np.array([array.ctypes.data for array in (*inputs, *outputs, *memory)])
        for entry in entries:
            start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, four_words)(code.address(entry))
            start(table.ctypes.data, run_tasks)
        return outputs

    return call


def in_numba(subject, text, folder):
    require_module("numba")
    import numba

    kernel = imported(text, folder).kernel
    users_own = numba.njit(lambda inputs: kernel(*inputs))
    return lambda *inputs: listed(users_own(inputs))


def in_tvm(subject, text, folder):
    require_module("tvm")
    module, is_constant = imported(text, folder), [t.constant for t in subject.workload.inputs]

    def call(*inputs):
        constants, free = (
            [a for a, c in zip(inputs, is_constant, strict=True) if c == own]
            for own in (True, False)
        )
        return listed(module.build(*constants)(*free))

    return call


def in_halide(subject, text, folder):
    require_module("halide")
    run = imported(text, folder).build()
    return lambda *inputs: listed(run(*inputs))


def in_iree(subject, text, folder):
    """The script is applied first, so what runs is the tiled and fused function."""
    require_module("iree")
    from examples.with_mlir import load

    function, shapes = load(text, subject.prefix), subject.plan.graph.shapes

    def call(*inputs):
        pairs = zip(inputs, subject.names("in"), strict=True)
        results = listed(
            function(
                *(array.reshape(shapes[subject.parameters[name].name]) for array, name in pairs)
            )
        )
        return [
            np.array(r.to_host()).reshape(t.shape)
            for r, t in zip(results, subject.workload.outputs, strict=True)
        ]

    return call


CONSUMERS = {"c": in_c, "numba": in_numba, "tvm": in_tvm, "halide": in_halide, "mlir": in_iree}
