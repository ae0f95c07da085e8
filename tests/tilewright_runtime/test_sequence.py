"""The native runner fills each kernel's table, limits its threads and stops at a fault."""

import ctypes

import numpy as np

from tilewright_runtime.cpu.sequence import Address, Entry, KernelSequence

POINTER, INTEGER = ctypes.c_void_p, ctypes.c_int64
TASKS = ctypes.CFUNCTYPE(None, POINTER, INTEGER, INTEGER, INTEGER)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, TASKS, POINTER, INTEGER, INTEGER)
ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.POINTER(POINTER), PARALLEL_FOR)


def address_of(function):
    return ctypes.cast(function, POINTER).value


def test_a_sequence_stops_after_the_entry_that_faults():
    seen, scratch = [], np.array([7, 0, 1], np.int32)
    kernel = ENTRY_POINT(lambda table, _: seen.append(table[0]))
    entries = [
        Entry(address_of(kernel), [Address(1, number), Address(0)], fault_offset)
        for number, fault_offset in enumerate([None, 4, 8, None])
    ]
    sequence, starts = KernelSequence(entries, threads=1), [scratch.ctypes.data, 1000]
    assert sequence.run(starts) == 2
    assert sequence.run(starts, range(3, 4)) is None
    assert seen == [1000, 1001, 1002, 1003]


def test_a_parallel_loop_gets_no_more_threads_than_the_sequence_has():
    calls = []
    tasks = TASKS(lambda _, thread, first, end: calls.append((thread, first, end)))
    kernel = ENTRY_POINT(lambda table, parallel_for: parallel_for(tasks, table, 64, 16))
    KernelSequence([Entry(address_of(kernel), [Address(0)], None)], threads=1).run([0])
    assert calls == [(0, 0, 64)]
