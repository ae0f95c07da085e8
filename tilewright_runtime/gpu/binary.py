"""A compiled GPU kernel as plain data. It imports no NumPy, so that compiling children start sooner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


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
    usage: dict[str, Usage] = field(hash=False)  # by the launch's name
    packed_bytes: int
    scratch_bytes: int
    bind_inputs: frozenset[str]  # the inputs that the bind launches read
    # Where in the scratch a kernel that takes indices from data keeps an int32. Each run writes it:
    # 1 if an index was out of range, and else 0.
    fault_offset: int | None = None

    def to_json(self) -> dict[str, Any]:
        """Gives all but the code. Saved models hold this."""
        described = vars(self) | {"bind_inputs": sorted(self.bind_inputs)}
        del described["code"]
        return described

    @staticmethod
    def from_json(code: bytes, document: Mapping[str, Any]) -> "GpuBinary":
        return GpuBinary(
            code,
            tuple(map(_read_launch, document["bind"])),
            tuple(map(_read_launch, document["run"])),
            {name: Usage(*usage) for name, usage in document["usage"].items()},
            document["packed_bytes"],
            document["scratch_bytes"],
            frozenset(document["bind_inputs"]),
            document["fault_offset"],
        )


def _read_launch(fields: Sequence[Any]) -> Launch:
    name, blocks, threads, shared_bytes, arguments = fields
    return Launch(name, blocks, threads, shared_bytes, tuple(map(tuple, arguments)))
