"""Reads the tensors that a model stores, in its own file or in files beside it.

A model names the files of its external weights itself, so it could name any file on the machine.
Only regular files inside the model's own folder are opened, once symbolic links are followed.
"""

import math
import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from model_graph.onnx import limits
from model_graph.onnx.failures import first_line
from model_graph.onnx.tensors import is_external, span
from tensor_ir.errors import InputError, shown

# The bits of an element, for the types that share a byte between several.
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}


class _Place(NamedTuple):
    """A place is where the bytes of an external tensor lie."""

    file: Path
    offset: int
    size_bytes: int


class Weights:
    """Weights holds the stored tensors of one model by their names, and reads each on demand."""

    def __init__(self, graph: Any, folder: Path, what: str) -> None:
        self._folder, self._what = Path(os.path.realpath(folder)), what
        self._stored = {tensor.name: tensor for tensor in graph.initializer}  # TensorProtos
        for node in graph.node:
            is_constant = node.op_type == "Constant" and len(node.output) == 1
            for attribute in node.attribute:
                if is_constant and attribute.name == "value":
                    self._stored[node.output[0]] = attribute.t

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def embed_small(self) -> None:
        """Moves the small external tensors into the model, since shapes may depend on them."""
        for name, stored in self._stored.items():
            is_short = len(stored.dims) <= limits.RANK
            if is_external(stored) and is_short and span(stored.dims) <= limits.KNOWN_ELEMENTS:
                stored.raw_data = self._bytes_at(self._place(name), name)
                stored.ClearField("external_data")
                stored.ClearField("data_location")

    def check(self, name: str) -> None:
        """Raises InputError if a tensor's external file is missing, short or not the model's own."""
        if is_external(self._stored[name]):
            self._place(name)

    def read(self, name: str) -> NDArray[Any]:
        """Gives a tensor's elements, or raises InputError if they do not fit its shape and type."""
        stored = self._stored[name]
        try:
            if not is_external(stored):
                return np.asarray(numpy_helper.to_array(stored))
            data = self._bytes_at(self._place(name), name)
            if onnx.TensorProto.DataType.Name(stored.data_type) in _PACKED_BITS:
                packed = onnx.TensorProto(
                    data_type=stored.data_type, dims=stored.dims, raw_data=data
                )
                return np.asarray(numpy_helper.to_array(packed))
            dtype = helper.tensor_dtype_to_np_dtype(stored.data_type)
            return np.frombuffer(data, dtype).reshape(tuple(stored.dims))
        except (ValueError, TypeError, KeyError) as error:
            raise self._error(name, f"do not fit its shape and type: {first_line(error)}") from None

    def _place(self, name: str) -> _Place:
        """Finds an external tensor's bytes, and checks that they are all there."""
        entries = {entry.key: entry.value for entry in self._stored[name].external_data}
        location, size_bytes = entries.get("location", ""), self._size_bytes(name)
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size_bytes))
        except ValueError:
            raise self._error(name, "have an offset or a length that is no number") from None
        if offset < 0 or length != size_bytes:
            raise self._error(
                name,
                f"take {size_bytes:,} bytes, but are said to take {length:,} from {offset:,} on",
            )
        file, file_bytes = self._file(name, location)
        if offset + size_bytes > file_bytes:
            raise self._error(
                name,
                f"end at byte {offset + size_bytes:,} of {shown(location)}, which has only "
                f"{file_bytes:,}; that file is cut short",
            )
        return _Place(file, offset, size_bytes)

    def _file(self, name: str, location: str | bytes) -> tuple[Path, int]:
        """Gives the file that a tensor names, with its size, if it is one that may be read."""
        if not isinstance(location, str) or not location or "\0" in location:
            raise self._error(name, "lie in another file, but that has no valid name")
        file = Path(os.path.realpath(self._folder / location))
        where = f"lie in {shown(location)}, which"
        if not file.is_relative_to(self._folder):
            raise self._error(
                name, f"{where} leads outside the model's folder; copy that file into the folder"
            )
        try:
            status = file.stat()
        except FileNotFoundError:
            raise self._error(name, f"{where} is missing; put that file beside the model") from None
        except OSError as error:
            raise self._error(name, f"{where} cannot be read: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise self._error(name, f"{where} is not a regular file")
        return file, status.st_size

    def _size_bytes(self, name: str) -> int:
        stored = self._stored[name]
        try:
            dtype = helper.tensor_dtype_to_np_dtype(stored.data_type)
        except KeyError:
            raise self._error(name, "have an unknown type") from None
        if dtype.hasobject or min(stored.dims, default=0) < 0:
            raise self._error(name, "have no fixed size")
        kind = onnx.TensorProto.DataType.Name(stored.data_type)
        return (
            int(math.prod(stored.dims)) * _PACKED_BITS.get(kind, 8 * int(dtype.itemsize)) + 7
        ) // 8

    def _bytes_at(self, place: _Place, name: str) -> bytes:
        try:
            with place.file.open("rb") as file:
                file.seek(place.offset)
                return file.read(place.size_bytes)
        except OSError as error:
            problem = f"lie in {shown(place.file.name)}, which cannot be read: {error.strerror}"
            raise self._error(name, problem) from None

    def _error(self, name: str, problem: str) -> InputError:
        return InputError(f"the elements of {shown(name)} in {self._what} {problem}")
