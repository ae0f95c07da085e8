"""The `Linker` for NVIDIA GPUs. It packs weights on the current device, one kernel's at a time."""

from collections.abc import Sequence

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.device import OnDevice, import_cupy
from tilewright_runtime.gpu.loader import GpuExecutable, Launcher
from tilewright_runtime.gpu.memory import BUFFER_ALIGNMENT_BYTES, allocate, copy_now
from tilewright_runtime.model.gpu import GpuModel
from tilewright_runtime.model.linker import Linker
from tilewright_runtime.model.manifest import Manifest, Processor


class GpuLinker(Linker[GpuBinary, GpuExecutable]):
    """Loads cubins, and runs their kernels on copies of the host's arrays."""

    alignment_bytes = BUFFER_ALIGNMENT_BYTES
    most_at_once = (
        4  # more would seldom find idle multiprocessors, and each takes room in the arena
    )

    def __init__(self, processor: Processor) -> None:
        self.processor = processor

    def available_bytes(self) -> int:
        free_bytes: int = import_cupy().cuda.runtime.memGetInfo()[0]
        return free_bytes

    def load(self, binary: GpuBinary) -> GpuExecutable:
        return GpuExecutable(binary)

    def pack(
        self, code: GpuExecutable, inputs: Sequence[Array | None], outputs: int, packed: Array
    ) -> None:
        self._call(code, code.binding, [*inputs, *[None] * outputs, packed], written=[packed])

    def compute(
        self, code: GpuExecutable, inputs: Sequence[Array], outputs: Sequence[Array], packed: Array
    ) -> None:
        self._call(code, code.running, [*inputs, *outputs, packed], written=outputs)

    def model(
        self, manifest: Manifest, kernels: Sequence[GpuExecutable], weights: Array
    ) -> GpuModel:
        return GpuModel(manifest, kernels, weights)

    def _call(
        self,
        code: GpuExecutable,
        launcher: Launcher,
        arrays: Sequence[Array | None],
        written: Sequence[Array],
    ) -> None:
        """Launches on copies of `arrays`, a table without the scratch, and copies the `written` back."""
        cuda = import_cupy().cuda
        runtime, stream = cuda.runtime, cuda.Stream(non_blocking=True)
        sizes_bytes = [0 if array is None else array.nbytes for array in arrays]
        with OnDevice(runtime, runtime.getDevice()):
            copies = [
                allocate(size_bytes, "packing a layer's weights")
                for size_bytes in (*sizes_bytes, code.binary.scratch_bytes)
            ]
            pairs = [
                (a, copy.ptr) for a, copy in zip(arrays, copies, strict=False) if a is not None
            ]
            for array, address in pairs:
                copy_now(runtime, address, array.ctypes.data, array.nbytes, stream.ptr)
            launcher.start([copy.ptr for copy in copies], stream.ptr)
            for array, address in pairs:
                if any(array is one for one in written):
                    copy_now(runtime, array.ctypes.data, address, array.nbytes, stream.ptr)
