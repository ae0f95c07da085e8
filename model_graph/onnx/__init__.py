"""ONNX models. Only the file's own bytes are read: no path inside it is ever opened."""

import importlib.util

from tensor_ir.errors import InputError

if not importlib.util.find_spec("onnx"):
    raise InputError("reading a model needs ONNX: pip install 'tilewright[onnx]'")
