"""A compiled GPU kernel as plain data. It imports no NumPy, so that compiling children start sooner."""

from dataclasses import dataclass
from typing import NamedTuple


class Launch(NamedTuple):
    """A launch says how to start one CUDA kernel.

    Each argument is a pointer, given as a slot of the table of addresses and an offset in bytes.
    """

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[tuple[int, int], ...]


class Usage(NamedTuple):
    """The resources that one thread of a kernel uses, as ptxas reports them."""

    registers: int
    spilled_bytes: int


@dataclass(frozen=True)
class GpuBinary:
    """A compiled kernel, as plain data that can pass between processes."""

    code: bytes  # a cubin
    bind: tuple[Launch, ...]  # these depend only on constants, and fill the packed data
    run: tuple[Launch, ...]
    usage: dict[str, Usage]  # by the launch's name
    packed_bytes: int
    scratch_bytes: int
    bind_inputs: frozenset[str]  # the inputs that the bind launches read
