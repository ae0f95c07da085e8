"""Builds generated CUDA for the host with the emulator, and checks it against the reference."""

import contextlib
import functools
import hashlib
import io
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from codegen.cuda.compiler import cuda_source
from measure.cases import POISON, WrongAnswerError, draw_cases
from search_space.gpu.rules import may_use_tensor_cores
from tests.building import require_program

_HERE = Path(__file__).parent
_SANITIZED = ("-fsanitize=address", "--param=asan-stack=0", "--param=asan-globals=0")


class EmulatorFault(Exception):
    pass


def compile_for_host(*arguments, text=None):
    command = [require_program("g++"), "-std=c++17", "-w", f"-I{_HERE}", *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]


@functools.cache
def runtime_object():
    """Built once for all test processes. The sanitizer sees its accesses through memcpy."""
    sources = b"".join(path.read_bytes() for path in sorted(_HERE.glob("emulator.*")))
    name = f"tilewright-emulator-{os.getuid()}-{hashlib.sha256(sources).hexdigest()[:16]}.o"
    path = Path(tempfile.gettempdir()) / name
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            partial = path.with_suffix(".part")
            compile_for_host(
                "-O2", "-fPIC", "-fno-builtin-memcpy", "-c", _HERE / "emulator.cpp", "-o", partial
            )
            partial.rename(path)
    return path


def _main(plan, source):
    """Runs the launches that stdin lists, on the table that follows there, and writes the table back.

    Each slot comes as its size and its bytes, so the sanitizer knows where a call's tensors end.
    """
    graph = plan.graph
    slots = len(graph.inputs + graph.outputs + graph.dims) + 2
    dims = range(slots - 2 - len(graph.dims), slots - 2)
    lines = [
        f"char *table[{slots}], *memory[{slots}]; long sizes[{slots}], blocks[{len(_launches(source))}];",
        "fread(blocks, sizeof blocks, 1, stdin); fread(sizes, sizeof sizes, 1, stdin);",
        f"for (int n = 0; n < {slots}; ++n)",
        "  fread(table[n] = memory[n] = (char*)malloc(sizes[n]), 1, sizes[n], stdin);",
        *(f"table[{slot}] = *(char**)memory[{slot}];" for slot in dims),
    ]
    for number, (name, _, threads, shared_bytes, arguments) in enumerate(_launches(source)):
        pointers = ", ".join(f"table[{slot}] + {offset}" for slot, offset in arguments)
        lines.append(
            f"if (blocks[{number}]) {{ void* arguments[] = {{{pointers}}}; emulator::launch([](void** given) "
            f"{{ call_kernel({name}, given); }}, arguments, blocks[{number}], {threads}, {shared_bytes}); }}"
        )
    lines.append(f"for (int n = 0; n < {slots}; ++n) fwrite(memory[n], 1, sizes[n], stdout);")
    return "int main() {\n" + "\n".join(lines) + "\n}\n"


def _launches(source):
    return [*source.bind, *source.run, *(one for _, own in source.sizing.pieces for one in own)]


def gpu_cases(program, target, seed=0):
    """Gives the cases with the bounds that the GPU's worker would use."""
    return draw_cases(program, seed, tensor_cores=may_use_tensor_cores(program, target))


class Emulated(NamedTuple):
    """What one run in the emulator left: its outputs, and whether it flagged an index."""

    outputs: list
    has_faulted: bool


def check_emulated(plan, cases, edit=str):
    """Checks the plan's CUDA, after `edit`, against each case's reference."""
    with emulated(plan, edit) as run:
        check_cases(run, cases)


def check_cases(run, cases, **point):
    for case in cases:
        for outputs, _ in run(
            *case.inputs.values(), **point
        ):  # a computed index may be out of range
            if problem := case.mismatch(outputs):
                raise WrongAnswerError(problem)


@contextlib.contextmanager
def emulated(plan, edit=str):
    """Builds the plan's CUDA under AddressSanitizer, and gives a function that runs it.

    That takes the inputs in the program's order and the dims by name, and yields an `Emulated` for each
    order of threads.
    """
    source = cuda_source(plan)
    text = f'#include "emulator.h"\n{edit(source.text)}\n{_main(plan, source)}'
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "kernel"
        compile_for_host(*_SANITIZED, runtime_object(), "-xc++", "-", "-o", program, text=text)
        yield functools.partial(_run, plan, source, program)


def _run(plan, source, program, *arrays, **point):
    graph = plan.graph
    tensors = [tensor.resized(point) for tensor in graph.outputs]
    given = {
        tensor.name: array.tobytes() for tensor, array in zip(graph.inputs, arrays, strict=True)
    }
    given |= {tensor.name: _poison(tensor.size_bytes) for tensor in tensors}
    given |= {dim.name: np.int64(point[dim.name]).tobytes() for dim in graph.dims}
    given |= {"packed": _poison(plan.memory.packed_bytes), "scratch": _poison(plan.scratch_bytes)}
    grids = {one.name: one.blocks for one in (*source.bind, *source.sizing.at(point, source.run))}
    sizes = list(map(len, given.values()))
    header = np.array([*(grids.get(one.name, 0) for one in _launches(source)), *sizes], np.int64)
    updates = dict(graph.updates)
    for order in ({}, {"EMULATOR_REVERSED": "1"}):
        environment = {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0", **order}
        if plan.target.capability < 90:
            environment["EMULATOR_BEFORE_HOPPER"] = "1"
        sent = header.tobytes() + b"".join(given.values())
        done = subprocess.run([program], input=sent, capture_output=True, env=environment)
        if done.returncode:
            raise EmulatorFault(done.stderr.decode()[:1500])
        stream = io.BytesIO(done.stdout)
        left = dict(zip(given, map(stream.read, sizes), strict=True))
        if any(
            left[t.name] != given[t.name] for t in graph.inputs if t.name not in updates.values()
        ):
            raise WrongAnswerError("it changed an input")
        outputs = [
            np.frombuffer(left[updates.get(t.name, t.name)], t.array_dtype).reshape(t.shape)
            for t in tensors
        ]
        yield Emulated(outputs, _flag(plan, left["scratch"]))


def _poison(size_bytes):
    return np.full(size_bytes, POISON, np.uint16).tobytes()[:size_bytes]


def _flag(plan, scratch):
    """Reads the fault flag, which every run must write."""
    if plan.fault_offset is None:
        return False
    (flag,) = np.frombuffer(scratch, np.int32, 1, plan.fault_offset)
    if flag not in (0, 1):
        raise WrongAnswerError(f"it left {flag} as its fault flag")
    return bool(flag)
