"""The `Linker` for CPUs, whose kernels run in this process on the host's own arrays."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright_runtime.cpu.binary import BIND_SYMBOL, RUN_SYMBOL, Binary
from tilewright_runtime.cpu.loader import Array, aligned_bytes
from tilewright_runtime.cpu.native import LoadedObject
from tilewright_runtime.cpu.sequence import Address, Entry, KernelSequence
from tilewright_runtime.forks import postponing_forks
from tilewright_runtime.machine import available_memory_bytes, usable_cores
from tilewright_runtime.model.cpu import CpuModel
from tilewright_runtime.model.linker import Linker
from tilewright_runtime.model.manifest import Manifest, Processor


class _Code(NamedTuple):
    """A binary, and its code in this process."""

    binary: Binary
    loaded: LoadedObject


class CpuLinker(Linker[Binary, _Code]):
    """Loads object files, and calls their entry points on all cores."""

    alignment_bytes = 64  # a cache line
    most_at_once = 1

    def __init__(self, processor: Processor) -> None:
        self.processor = processor

    def available_bytes(self) -> int:
        return available_memory_bytes()

    @postponing_forks()
    def load(self, binary: Binary) -> _Code:
        return _Code(binary, LoadedObject(binary.code, (BIND_SYMBOL, RUN_SYMBOL)))

    def pack(
        self, code: _Code, inputs: Sequence[Array | None], outputs: int, packed: Array
    ) -> None:
        self._call(code, BIND_SYMBOL, [*inputs, *[None] * outputs, packed])

    def compute(
        self, code: _Code, inputs: Sequence[Array], outputs: Sequence[Array], packed: Array
    ) -> None:
        self._call(code, RUN_SYMBOL, [*inputs, *outputs, packed])

    def model(self, manifest: Manifest, kernels: Sequence[_Code], weights: Array) -> CpuModel:
        return CpuModel(manifest, [kernel.loaded for kernel in kernels], weights)

    def _call(self, code: _Code, symbol: str, arrays: Sequence[Array | None]) -> None:
        """Calls an entry point. `arrays` is its table without the scratch."""
        arrays = [*arrays, aligned_bytes(code.binary.scratch_bytes)]
        table = [Address(region) for region in range(len(arrays))]
        entry = Entry(code.loaded.address(symbol), table, fault_offset=None)
        starts = [0 if array is None else array.ctypes.data for array in arrays]
        KernelSequence([entry], usable_cores()).run(starts)
