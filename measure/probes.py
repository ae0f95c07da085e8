"""Small kernels that each exercise one limit of a processor, on all of a target's threads."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from codegen.builder import Builder, index
from codegen.ir import Address, Block, BufferRef, Module, Value
from codegen.llvm.printer import print_module
from measure.timing import Call
from tensor_ir.program import Program
from tensor_ir.targets.cpu import Target
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.loader import Caller, Executable, aligned_bytes
from tilewright_runtime.cpu.machine_code import compile_object
from tilewright_runtime.tensors import Tensor

_CHAINS = 12  # enough independent FMAs to cover their latency on any core
_FMA_STEPS, _CLOCK_STEPS = 80_000, 200_000
_STREAMS, _VECTORS_PER_STEP = 4, 2
_STAGGER_STEPS = 5  # an odd spacing keeps the streams off one cache set
_LEAST_READ_BYTES = 2**25  # by each thread in a call, so that the first pass hardly counts
_BARRIERS = 4
_FLOAT_BYTES = 4
_DATA, _RESULT = BufferRef("data", "float32", 0), BufferRef("result", "float32", 1)

_Body = Callable[[Builder, Value], Sequence[Value]]


class Probe(NamedTuple):
    """A probe is a call, with how much of its kind of work each thread does in it."""

    call: Call
    work: float


class Probes:
    """Makes the probes of one target. They share `size_bytes` of data."""

    def __init__(self, target: Target, size_bytes: int) -> None:
        self._target, self._lanes = target, target.lanes("float32")
        self._data = aligned_bytes(size_bytes).view(np.float32)
        self._data.fill(0.5)

    def cycles(self) -> Probe:
        """Gives a chain of integer operations, each of which takes one cycle on every core."""

        def chain(b: Builder, task: Value) -> Sequence[Value]:
            mask = b.bitcast(b.load(Address(_DATA, index(0)), 1), "int32")
            other = b.convert(task, "int32")
            (last,) = b.loop(
                index(_CLOCK_STEPS), [mask], lambda _, x: [b.op("or", b.op("add", *x, mask), other)]
            )
            return [b.splat(b.bitcast(last, "float32"), self._lanes)]

        return Probe(self._compiled(chain), 2 * _CLOCK_STEPS)

    def multiply_adds(self) -> Probe:
        """Gives independent chains of vector FMAs that stay in registers."""

        def chains(b: Builder, task: Value) -> Sequence[Value]:
            places = (Address(_DATA, index(0), n * self._lanes) for n in range(_CHAINS + 1))
            x, *start = (b.load(place, self._lanes) for place in places)
            return b.loop(
                index(_FMA_STEPS), start, lambda _, sums: [b.op("fma", s, x, x) for s in sums]
            )

        return Probe(self._compiled(chains), _CHAINS * _FMA_STEPS)

    def reads(self, thread_bytes: int) -> Probe:
        """Gives a kernel in which each thread reads about so many bytes of its own, again and again."""
        steps, size_bytes = self._steps(thread_bytes)
        passes = max(1, _LEAST_READ_BYTES // size_bytes)

        def read(b: Builder, task: Value) -> Sequence[Value]:
            def add(step: Value, sums: Sequence[Value]) -> Sequence[Value]:
                loads = (b.load(place, self._lanes) for place in self._places(b, task, step, steps))
                return [b.op("add", total, value) for total, value in zip(sums, loads, strict=True)]

            start = [b.load(Address(_DATA, index(0)), self._lanes)] * (_STREAMS * _VECTORS_PER_STEP)
            return b.loop(index(passes), start, lambda _, sums: b.loop(index(steps), sums, add))

        return Probe(self._compiled(read), passes * size_bytes)

    def streaming_stores(self, thread_bytes: int) -> Probe:
        """Gives a kernel in which each thread writes about so many bytes past the caches."""
        steps, size_bytes = self._steps(thread_bytes)

        def write(b: Builder, task: Value) -> Sequence[Value]:
            value = b.load(Address(_DATA, index(0)), self._lanes)

            def store(step: Value, _: Sequence[Value]) -> Sequence[Value]:
                for place in self._places(b, task, step, steps):
                    b.store(place, value, stream=True)
                return ()

            b.loop(index(steps), (), store)
            return [value]

        return Probe(self._compiled(write), size_bytes)

    def barriers(self) -> Probe:
        """Gives some parallel loops in a row that do next to nothing."""

        def copy(b: Builder, task: Value) -> Sequence[Value]:
            return [b.load(Address(_DATA, index(0)), self._lanes)]

        return Probe(self._compiled(copy, _BARRIERS), _BARRIERS)

    def _steps(self, thread_bytes: int) -> tuple[int, int]:
        """Gives how many steps of all streams fit in so many bytes, and the bytes that they cover."""
        step_bytes = _FLOAT_BYTES * self._lanes * _STREAMS * _VECTORS_PER_STEP
        steps = max(1, thread_bytes // step_bytes - _STAGGER_STEPS)
        return steps, steps * step_bytes

    def _places(self, b: Builder, task: Value, step: Value, steps: int) -> list[Address]:
        width = _VECTORS_PER_STEP * self._lanes
        base = b.op("mul", b.op("add", b.op("mul", task, steps * _STREAMS), step), width)
        offsets = range(0, width, self._lanes)
        return [
            Address(_DATA, base, n * steps * width + at) for n in range(_STREAMS) for at in offsets
        ]

    def _compiled(self, body: _Body, repeats: int = 1) -> Call:
        """Compiles a kernel that runs `body` once on each thread, so many times over.

        The values that `body` gives are summed and stored, so that the compiler cannot drop the work.
        """
        b, target = Builder(), self._target

        def run_task(task: Value) -> Sequence[Value]:
            total = functools.reduce(functools.partial(b.op, "add"), body(b, task))
            b.store(Address(_RESULT, b.op("mul", task, self._lanes)), total)
            return ()

        for _ in range(repeats):
            b.parallel(target.threads, target.threads, run_task)
        text = print_module(Module((_DATA, _RESULT), Block([]), b.finish()), target)
        data = Tensor(_DATA.name, self._data.shape, "float32")
        result = Tensor(_RESULT.name, (target.threads * self._lanes,), "float32")
        binary = Binary(compile_object(text, target.architecture), 0, 0, frozenset())
        caller = Caller(Executable(Program((data,), (), (result,)), binary), {}, (data,))
        output = np.empty(result.shape, np.float32)
        return functools.partial(caller.call, caller.new_frame(), self._data, output)
