"""Describes a compiled model, apart from its machine code and its weights.

Every tensor lies at an `Address`, in one of these regions of memory:

    NOWHERE           a null pointer, for a constant that a kernel only reads in its packed form
    WEIGHTS           packed data and raw constants, which all runs share and none writes
    ARENA             the activations and the scratch of one run
    FIRST_ARGUMENT    the first input; the other inputs follow, then the outputs, and last
                      an int64 for each dim

Saved models hold these fields as JSON, so a change to them needs a new `files.FORMAT_VERSION`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from tilewright_runtime.cpu.sequence import Address
from tilewright_runtime.sizes import (
    Dim,
    Point,
    Size,
    size_from_json,
    size_to_json,
    value_at,
)
from tilewright_runtime.sizing import Sizing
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
    # If the counts depend on run-time sizes, the least time follows from these for each call.
    peak_flops: float | None = None
    weights_s: float = 0  # the time that the weights take to come from memory

    def at(self, point: Point) -> "Work":
        """Gives the work of a call with these sizes."""
        own = replace(
            self, flops=value_at(self.flops, point), moved_bytes=value_at(self.moved_bytes, point)
        )
        if self.peak_flops is None:
            return own
        least_s, bound = max(
            (own.flops / self.peak_flops, "arithmetic"), (self.weights_s, "memory")
        )
        return replace(own, least_latency_s=least_s, bound=bound)


@dataclass(frozen=True)
class Step:
    """A step is one layer's call of a kernel."""

    name: str
    kernel: int  # the number of its object file or cubin
    table: tuple[Address, ...]  # as the kernel reads it: inputs, outputs, dims, packed, scratch
    fault_offset: int | None  # as in `Binary`
    outputs: tuple[Placed, ...]  # in the order of its workload
    match: str  # the grade of its schedule, such as "exact" or "predicted"
    work: Work
    wave: int  # neighbours with the same number may run at once: neither touches what the other writes


@dataclass(frozen=True)
class Accuracy:
    """An accuracy says how far a lower precision has moved a model's outputs, on one input."""

    precision: str
    instructions: tuple[str, ...]  # for dot products; without any it computes in float32
    is_sample_given: bool  # otherwise the input was random
    # For each output: the length of its difference from the float32 one, as a share of that one's length.
    errors: tuple[float, ...]

    def __str__(self) -> str:
        used = ", ".join(self.instructions) or "float32 arithmetic"
        sample = "the sample" if self.is_sample_given else "a random input"
        first, *others = self.errors
        errors = f"{first:.2%}"
        if others:
            errors += f" in the first output, and up to {max(others):.2%} in the others"
        return f"{self.precision}, with {used}: on {sample} the error against float32 is {errors}"


@dataclass(frozen=True)
class Manifest:
    """A manifest says how to run a model: which kernels to call, in which order and on what."""

    name: str
    processor: Processor
    inputs: tuple[Tensor, ...]
    # An output that does not lie in its own region is copied there after the last step.
    outputs: tuple[Placed, ...]
    steps: tuple[Step, ...]
    arena_bytes: int  # enough for the largest sizes
    sizing: Sizing = field(default_factory=Sizing)
    accuracy: Accuracy | None = None

    @property
    def sizes_region(self) -> int:
        return FIRST_ARGUMENT + len(self.inputs) + len(self.outputs)

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = _as_json(self)
        return document

    @staticmethod
    def from_json(document: Mapping[str, Any]) -> "Manifest":
        processor = document["processor"]
        sizing = Sizing.from_json(document["sizing"]) if "sizing" in document else Sizing()
        dims = {dim.name: dim for dim in sizing.dims}
        return Manifest(
            document["name"],
            Processor(**processor | {"features": tuple(processor["features"])}),
            tuple(_read_tensor(tensor, dims) for tensor in document["inputs"]),
            tuple(_read_placed(output, dims) for output in document["outputs"]),
            tuple(_read_step(step, dims) for step in document["steps"]),
            document["arena_bytes"],
            sizing,
            _read_accuracy(document.get("accuracy")),
        )


def _read_accuracy(document: Mapping[str, Any] | None) -> Accuracy | None:
    if document is None:
        return None
    lists = {key: tuple(document[key]) for key in ("instructions", "errors")}
    return Accuracy(**{**document, **lists})


def _as_json(value: Any) -> Any:
    if isinstance(value, Size | Sizing):
        return size_to_json(value) if isinstance(value, Size) else value.to_json()
    if is_dataclass(value):
        return {own.name: _as_json(getattr(value, own.name)) for own in fields(value)}
    return list(map(_as_json, value)) if isinstance(value, tuple) else value


def _read_tensor(document: Mapping[str, Any], dims: Mapping[str, Dim]) -> Tensor:
    shape = tuple(size_from_json(size, dims) for size in document["shape"])
    return Tensor(document["name"], shape, document["dtype"])


def _read_placed(document: Mapping[str, Any], dims: Mapping[str, Dim]) -> Placed:
    return Placed(_read_tensor(document["tensor"], dims), Address(*document["address"]))


def _read_step(document: Mapping[str, Any], dims: Mapping[str, Dim]) -> Step:
    work = document["work"]
    return Step(
        document["name"],
        document["kernel"],
        tuple(Address(*address) for address in document["table"]),
        document["fault_offset"],
        tuple(_read_placed(output, dims) for output in document["outputs"]),
        document["match"],
        Work(**work | {key: size_from_json(work[key], dims) for key in ("flops", "moved_bytes")}),
        document["wave"],
    )
