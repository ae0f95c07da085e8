"""A compiled GPU kernel as plain data. It imports no NumPy, so that compiling children start sooner."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright_runtime.sizes import Point, value_at


class Launch(NamedTuple):
    """A launch says how to start one CUDA kernel.

    Each argument is a pointer or a dim, given as a slot of the table and an offset in bytes.
    """

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[tuple[int, int], ...]


class SizedLaunches(NamedTuple):
    """Says how the launches of a kernel with ranges depend on a call's sizes."""

    # Each piece has a limit for some dims, and launches. The first that fits replaces the usual ones.
    pieces: tuple[tuple[tuple[tuple[str, int], ...], tuple[Launch, ...]], ...] = ()
    # By a launch's name, the sizes whose product is its number of blocks.
    trips: tuple[tuple[str, tuple[int, ...]], ...] = ()

    def at(self, point: Point, usual: Sequence[Launch]) -> list[Launch]:
        """Gives the launches of a call with these sizes, without any that would have no block."""
        fitting = (
            own for limits, own in self.pieces if all(point[n] <= most for n, most in limits)
        )
        trips, launches = dict(self.trips), []
        for launch in next(fitting, usual):
            factors = trips.get(launch.name, [launch.blocks])
            if blocks := math.prod(max(value_at(factor, point), 0) for factor in factors):
                launches.append(launch._replace(blocks=blocks))
        return launches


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
    sizing: SizedLaunches = field(default_factory=SizedLaunches)

    @property
    def launches(self) -> list[Launch]:
        """Every launch that it has, in any piece."""
        of_pieces = (launch for _, launches in self.sizing.pieces for launch in launches)
        return [*self.bind, *self.run, *of_pieces]

    def to_json(self) -> dict[str, Any]:
        """Gives all but the code of a kernel with fixed sizes. Saved models hold this."""
        described = vars(self) | {"bind_inputs": sorted(self.bind_inputs)}
        del described["code"], described["sizing"]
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
