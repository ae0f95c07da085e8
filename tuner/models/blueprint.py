"""A linked model without its weights, and the filling in of those.

A blueprint is plain data, and this module imports no compiler. So one can be pickled, and another
process can make a `Model` of it with any weights of the same shapes.
"""

import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from model_graph.derivations import roots, work_out
from model_graph.image_layout import ImageLayout
from model_graph.nodes import Value
from tensor_ir.errors import InputError, TuningError
from tilewright_runtime.cpu.loader import Array, aligned_bytes
from tilewright_runtime.machine import usable_cores
from tilewright_runtime.model import Model
from tilewright_runtime.model.linker import Linker
from tilewright_runtime.model.manifest import Manifest
from tilewright_runtime.tensors import numpy_dtype

_BYTES_PER_TOUCH = 2**24

Elements: TypeAlias = Callable[[Value], Array]  # as in `ModelGraph`
# The shape in which a constant is read as an image, and that image's layout.
Image: TypeAlias = tuple[tuple[int, ...], ImageLayout]


class Constant(NamedTuple):
    """A constant that no layer computes, in the order in which its readers expect it."""

    value: Value
    image: Image | None

    def read(self, elements: Elements) -> Array:
        """Gives its elements as a contiguous array."""
        array = work_out(self.value, partial(_stored_elements, elements))
        if self.image:
            shape, layout = self.image
            array = layout.arranged(array.reshape(shape))
        return np.require(array, requirements=["C", "A"])


def _stored_elements(elements: Elements, value: Value) -> Array:
    """Gives the elements of a constant that no pass has derived."""
    dtype = numpy_dtype(value.dtype)
    if _is_number(value):
        return np.full(value.shape, value.literal, dtype)
    array = np.asarray(elements(value))
    if array.size != value.size or array.dtype != dtype:
        raise InputError(
            f"the constant {value.name} should be {value.dtype} of shape {value.shape}, but "
            f"its elements are {array.dtype} of shape {array.shape}"
        )
    return array


def _is_number(value: Value) -> bool:
    """Says whether a constant is a number that an operator brought in, and that no file holds."""
    return value.literal is not None and not value.name


# An int counts the outputs of all `Computing` steps, in their order.
Source: TypeAlias = Constant | int


class Packing(NamedTuple):
    """A step in which a kernel fills in its packed data."""

    kernel: int
    start: int  # of that data in the weights
    inputs: Sequence[Source | None]  # None for one that packing does not read
    outputs: int  # how many the kernel has, with its dims


class Computing(NamedTuple):
    """A step that runs a layer for its constant outputs, which a later step packs."""

    kernel: int
    start: int  # of its packed data in the weights
    inputs: Sequence[Source | None]  # None for one that cannot change those outputs, and is zeros
    inputs_bytes: Sequence[int]
    outputs_bytes: Sequence[int]


class Blueprint(NamedTuple):
    """A blueprint is all of a compiled model but the elements of its weights."""

    linker: Linker[Any, Any]
    manifest: Manifest
    binaries: Sequence[Any]  # of the linker's kind, by the numbers that steps use
    weights_bytes: int
    raw: Sequence[tuple[Constant, int]]  # what each run reads, with where it starts in the weights
    steps: Sequence[Packing | Computing]

    def weights(self) -> list[Value]:
        """Lists the values whose elements `model` asks for."""
        sources = [source for step in self.steps for source in step.inputs]
        sources += (constant for constant, _ in self.raw)
        values = (source.value for source in sources if isinstance(source, Constant))
        stored = dict.fromkeys(root for value in values for root in roots(value))
        return [value for value in stored if not _is_number(value)]

    def model(self, elements: Elements) -> Model:
        """Loads the kernels and packs the weights. One layer's unpacked ones are held at a time."""
        self._require_memory()
        kernels = list(map(self.linker.load, self.binaries))
        weights, computed = _resident_bytes(self.weights_bytes), list[Array]()

        def read(source: Source) -> Array:
            return computed[source] if isinstance(source, int) else source.read(elements)

        for constant, start in self.raw:
            own = constant.read(elements).reshape(-1).view(np.uint8)
            weights[start : start + own.size] = own
        for step in self.steps:
            code = kernels[step.kernel]
            packed = weights[step.start : step.start + self.binaries[step.kernel].packed_bytes]
            if isinstance(step, Packing):
                given = [None if source is None else read(source) for source in step.inputs]
                self.linker.pack(code, given, step.outputs, packed)
            else:
                inputs = [
                    aligned_bytes(size_bytes) if source is None else read(source)
                    for source, size_bytes in zip(step.inputs, step.inputs_bytes, strict=True)
                ]
                outputs = list(map(aligned_bytes, step.outputs_bytes))
                self.linker.compute(code, inputs, outputs, packed)
                computed += outputs
        return self.linker.model(self.manifest, kernels, weights)

    def _require_memory(self) -> None:
        needed_bytes = self.weights_bytes + self.manifest.arena_bytes
        if needed_bytes > (available_bytes := self.linker.available_bytes()):
            raise TuningError(
                f"the model needs {needed_bytes:,} bytes for its weights and activations, and "
                f"{available_bytes:,} are available"
            )


def _resident_bytes(size: int) -> Array:
    """Allocates zeroed bytes, and has all cores touch their pages.

    Getting new pages from the system takes several times as long as packing weights into them.
    """
    memory = aligned_bytes(size)
    starts = range(0, size - _BYTES_PER_TOUCH, _BYTES_PER_TOUCH)
    with ThreadPoolExecutor(usable_cores()) as threads:
        for start in starts:
            threads.submit(memory[start : start + _BYTES_PER_TOUCH : mmap.PAGESIZE].fill, 0)
    return memory
