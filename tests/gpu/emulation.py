"""Builds generated CUDA for the host with the emulator, and checks it against the reference."""

import contextlib
import functools
import hashlib
import math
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
    """Reads the table's slots from stdin, runs every launch, and writes every slot to stdout."""
    graph = plan.graph
    sizes = [tensor.size_bytes for tensor in graph.inputs + graph.outputs]
    sizes += [plan.memory.packed_bytes, plan.scratch_bytes]
    lines = [f"char* table[{len(sizes)}];"]
    for slot, size in enumerate(sizes):
        lines.append(f"fread(table[{slot}] = (char*)malloc({size}), 1, {size}, stdin);")
    for name, blocks, threads, shared_bytes, arguments in source.bind + source.run:
        pointers = ", ".join(f"table[{slot}] + {offset}" for slot, offset in arguments)
        lines.append(
            f"{{ void* arguments[] = {{{pointers}}}; emulator::launch([](void** given) "
            f"{{ call_kernel({name}, given); }}, arguments, {blocks}, {threads}, {shared_bytes}); }}"
        )
    lines += [f"fwrite(table[{slot}], 1, {size}, stdout);" for slot, size in enumerate(sizes)]
    return "int main() {\n" + "\n".join(lines) + "\n}\n"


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
        for case in cases:
            for outputs, _ in run(*case.inputs.values()):  # a computed index may be out of range
                if problem := case.mismatch(outputs):
                    raise WrongAnswerError(problem)


@contextlib.contextmanager
def emulated(plan, edit=str):
    """Builds the plan's CUDA under AddressSanitizer, and gives a function that runs it.

    That takes the inputs in the program's order, and yields an `Emulated` for each order of threads.
    """
    source = cuda_source(plan)
    text = f'#include "emulator.h"\n{edit(source.text)}\n{_main(plan, source)}'
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "kernel"
        compile_for_host(*_SANITIZED, runtime_object(), "-xc++", "-", "-o", program, text=text)
        yield functools.partial(_run, plan, program)


def _run(plan, program, *arrays):
    inputs = b"".join(array.tobytes() for array in arrays)
    unwritten = [t.size_bytes for t in plan.graph.outputs]
    unwritten.append(plan.memory.packed_bytes + plan.scratch_bytes)
    poison = np.full(max(unwritten), POISON, np.uint16).tobytes()
    given = inputs + b"".join(poison[:size_bytes] for size_bytes in unwritten)
    for order in ({}, {"EMULATOR_REVERSED": "1"}):
        environment = {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0", **order}
        if plan.target.capability < 90:
            environment["EMULATOR_BEFORE_HOPPER"] = "1"
        done = subprocess.run([program], input=given, capture_output=True, env=environment)
        if done.returncode:
            raise EmulatorFault(done.stderr.decode()[:1500])
        if not done.stdout.startswith(inputs):
            raise WrongAnswerError("it changed an input")
        yield Emulated(_outputs(plan.graph, done.stdout, len(inputs)), _flag(plan, done.stdout))


def _flag(plan, data):
    """Reads the fault flag from the scratch, which is the last slot. Every run must write it."""
    if plan.fault_offset is None:
        return False
    (flag,) = np.frombuffer(data, np.int32, 1, len(data) - plan.scratch_bytes + plan.fault_offset)
    if flag not in (0, 1):
        raise WrongAnswerError(f"it left {flag} as its fault flag")
    return bool(flag)


def _outputs(graph, data, offset):
    outputs = []
    for tensor in graph.outputs:
        flat = np.frombuffer(data, tensor.array_dtype, math.prod(tensor.shape), offset)
        outputs.append(flat.reshape(tensor.shape))
        offset += tensor.size_bytes
    return outputs
