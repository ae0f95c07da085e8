"""Describes a compiled model, apart from its machine code and its weights.

Every tensor lies at an `Address`, in one of these regions of memory:

    NOWHERE           a null pointer, for a constant that a kernel only reads in its packed form
    WEIGHTS           packed data and raw constants, which all runs share and none writes
    ARENA             the activations and the scratch of one run
    FIRST_ARGUMENT    the first input; the other inputs follow, and then the outputs

Saved models hold these fields as JSON, so a change to them needs a new `files.FORMAT_VERSION`.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tilewright_runtime.cpu.sequence import Address
from tilewright_runtime.tensors import Tensor

NOWHERE, WEIGHTS, ARENA, FIRST_ARGUMENT = range(4)


@dataclass(frozen=True)
class Processor:
    """The kind of processor or GPU that a model's code was compiled for."""

    name: str
    system: str  # as in `sys.platform`, which decides the format of object files
    architecture: str  # such as "x86_64" or "sm_90"
    features: tuple[str, ...]  # LLVM's names for the instruction sets that the code may use
    threads: int


@dataclass(frozen=True)
class Placed:
    """A tensor, and where its elements lie."""

    tensor: Tensor
    address: Address


@dataclass(frozen=True)
class Work:
    """What one layer has to do, and the least time that this takes if a roofline was known."""

    flops: int
    moved_bytes: int  # of the inputs and weights that it reads, and the outputs that it writes
    least_latency_s: float | None = None
    bound: str | None = None  # "arithmetic" or "memory", whichever sets that least time


@dataclass(frozen=True)
class Step:
    """A step is one layer's call of a kernel."""

    name: str
    kernel: int  # the number of its object file or cubin
    table: tuple[Address, ...]  # as the kernel reads it: inputs, outputs, packed data and scratch
    fault_offset: int | None  # as in `Binary`
    outputs: tuple[Placed, ...]  # in the order of its workload
    match: str  # the grade of its schedule, such as "exact" or "predicted"
    work: Work
    wave: int  # neighbours with the same number may run at once: neither touches what the other writes


@dataclass(frozen=True)
class Manifest:
    """A manifest says how to run a model: which kernels to call, in which order and on what."""

    name: str
    processor: Processor
    inputs: tuple[Tensor, ...]
    # An output that does not lie in its own region is copied there after the last step.
    outputs: tuple[Placed, ...]
    steps: tuple[Step, ...]
    arena_bytes: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(document: Mapping[str, Any]) -> "Manifest":
        processor = document["processor"]
        return Manifest(
            document["name"],
            Processor(**processor | {"features": tuple(processor["features"])}),
            tuple(map(_read_tensor, document["inputs"])),
            tuple(map(_read_placed, document["outputs"])),
            tuple(map(_read_step, document["steps"])),
            document["arena_bytes"],
        )


def _read_tensor(document: Mapping[str, Any]) -> Tensor:
    return Tensor(document["name"], tuple(document["shape"]), document["dtype"])


def _read_placed(document: Mapping[str, Any]) -> Placed:
    return Placed(_read_tensor(document["tensor"]), Address(*document["address"]))


def _read_step(document: Mapping[str, Any]) -> Step:
    return Step(
        document["name"],
        document["kernel"],
        tuple(Address(*address) for address in document["table"]),
        document["fault_offset"],
        tuple(map(_read_placed, document["outputs"])),
        document["match"],
        Work(**document["work"]),
        document["wave"],
    )
