"""Runs several kernels one after another in one native call, through sequence.ll."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.cpu.native import runtime

_NONE = -1  # sequence.ll's word for no fault flag, and for no fault
_INTEGER, _POINTER = ctypes.c_int64, ctypes.c_void_p
# ctypes releases the GIL for the length of a call.
_RUN_SEQUENCE = ctypes.CFUNCTYPE(
    _INTEGER, _POINTER, _INTEGER, _INTEGER, _POINTER, _INTEGER, _INTEGER, _POINTER
)


class Address(NamedTuple):
    """An address is a place in a numbered region of memory. Each run says where the regions start."""

    region: int
    offset_bytes: int = 0


class Entry(NamedTuple):
    """An entry is one call of a kernel's entry point."""

    function: int  # the address of the entry point, whose code must stay loaded
    table: Sequence[Address]  # of the inputs, the outputs, the packed data and the scratch
    fault_offset: int | None  # as in `Binary`


class KernelSequence:
    """A list of entries in the form that native code runs. Several threads may run it at once."""

    def __init__(self, entries: Sequence[Entry], threads: int) -> None:
        """No parallel loop will use more than `threads`, whatever its kernel was compiled for."""
        self._threads = threads
        self._longest_table = max((len(entry.table) for entry in entries), default=0)
        self._tables = [np.array(entry.table, np.int64) for entry in entries]
        rows = [
            (function, table.ctypes.data, len(table), _NONE if fault is None else fault)
            for (function, _, fault), table in zip(entries, self._tables, strict=True)
        ]
        self._entries = np.array(rows, np.int64)
        self._entries_address = self._entries.ctypes.data
        self._run = _RUN_SEQUENCE(runtime().run_sequence)

    def run(
        self, starts: Sequence[int], part: range | None = None, durations_ns: Array | None = None
    ) -> int | None:
        """Runs all the entries, or those in `part`. `starts` has the address of each region.

        If an entry meets an index that is out of range, this stops after it and gives its number.
        `durations_ns` is an int64 for each entry, which receives the time that it took.
        """
        if part is None:
            part = range(len(self._tables))
        faulted: int = self._run(
            self._entries_address,
            part.start,
            part.stop,
            (_POINTER * len(starts))(*starts),
            self._longest_table,
            self._threads,
            None if durations_ns is None else durations_ns.ctypes.data,
        )
        return None if faulted == _NONE else faulted
