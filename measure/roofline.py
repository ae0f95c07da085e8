"""Measures the machine's limits with two small kernels: a chain of FMAs, and a stream of loads."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from codegen.builder import Builder, index
from codegen.ir import Address, Block, BufferRef, Module, Value
from codegen.llvm.printer import print_module
from measure.timing import seconds_for
from tensor_ir.byte_sizes import MIB
from tensor_ir.program import Program
from tensor_ir.targets.cpu import Target
from tensor_ir.trial import Roofline
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.loader import Caller, Executable, aligned_bytes
from tilewright_runtime.cpu.machine_code import compile_object
from tilewright_runtime.tensors import Tensor

_CHAINS = 12  # enough independent FMAs to cover their latency on any core
_FMA_STEPS = 20_000
_STREAMS = 4
_FMA_RUNS, _STREAM_RUNS = 40, 5
_TASKS_PER_THREAD = 4
_FLOAT_BYTES = 4
_SOURCE, _RESULT = BufferRef("source", "float32", 0), BufferRef("result", "float32", 1)


def measure_roofline(target: Target) -> Roofline:
    """Measures the peak float32 arithmetic and the memory bandwidth on the target's threads.

    Both figures are the best of several runs: a limit is what the machine can do at all.
    """
    tasks = _TASKS_PER_THREAD * target.threads
    return Roofline(_peak_flops(target, tasks), _memory_bytes_per_s(target, tasks))


def _peak_flops(target: Target, tasks: int) -> float:
    """Times independent chains of vector FMAs that stay in registers."""
    lanes = target.lanes("float32")

    def fma_chains(b: Builder, task: Value) -> Sequence[Value]:
        x, *start = (
            b.load(Address(_SOURCE, index(0), n * lanes), lanes) for n in range(_CHAINS + 1)
        )
        return b.loop(
            index(_FMA_STEPS), start, lambda _, sums: [b.op("fma", s, x, x) for s in sums]
        )

    flops = 2 * lanes * _CHAINS * _FMA_STEPS * tasks
    return flops / _best_s(target, tasks, fma_chains, source_bytes=4096, runs=_FMA_RUNS)


def _memory_bytes_per_s(target: Target, tasks: int) -> float:
    """Times the summing of a buffer that is meant to be too large for the caches."""
    lanes = target.lanes("float32")
    size_bytes = min(max(4 * target.l3_bytes, 64 * MIB), 256 * MIB)
    step_bytes = _FLOAT_BYTES * lanes * tasks * _STREAMS
    steps = size_bytes // step_bytes - 5  # odd spacing keeps the streams off one cache set

    def streams(b: Builder, task: Value) -> Sequence[Value]:
        def add(step: Value, sums: Sequence[Value]) -> Sequence[Value]:
            base = b.op("mul", b.op("add", b.op("mul", task, steps * _STREAMS), step), lanes)
            loads = (
                b.load(Address(_SOURCE, base, n * steps * lanes), lanes) for n in range(_STREAMS)
            )
            return [b.op("add", total, value) for total, value in zip(sums, loads, strict=True)]

        return b.loop(index(steps), [b.load(Address(_SOURCE, index(0)), lanes)] * _STREAMS, add)

    return step_bytes * steps / _best_s(target, tasks, streams, size_bytes, _STREAM_RUNS)


def _best_s(
    target: Target,
    tasks: int,
    body: Callable[[Builder, Value], Sequence[Value]],
    source_bytes: int,
    runs: int,
) -> float:
    """Compiles a kernel that runs `body` in parallel tasks, and gives its least time over `runs`.

    The values that `body` gives are summed and stored, so that the compiler cannot drop the work.
    """
    b, lanes = Builder(), target.lanes("float32")

    def run_task(task: Value) -> Sequence[Value]:
        total = functools.reduce(functools.partial(b.op, "add"), body(b, task))
        b.store(Address(_RESULT, b.op("mul", task, lanes)), total)
        return ()

    b.parallel(tasks, target.threads, run_task)
    text = print_module(Module((_SOURCE, _RESULT), Block([]), b.finish()), target)
    source = Tensor(_SOURCE.name, (source_bytes // _FLOAT_BYTES,), "float32")
    result = Tensor(_RESULT.name, (tasks * lanes,), "float32")
    binary = Binary(compile_object(text, target.architecture), 0, 0, frozenset())
    caller = Caller(Executable(Program((source,), (), (result,)), binary), {}, (source,))
    data = aligned_bytes(source_bytes).view(np.float32)
    data.fill(0.5)
    call = functools.partial(
        caller.call, caller.new_frame(), data, np.empty(result.shape, np.float32)
    )
    return min(seconds_for(call) for _ in range(runs))
