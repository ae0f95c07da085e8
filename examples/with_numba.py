"""Calls a looked-up kernel from inside @njit code."""

import importlib
import sys
import tempfile
from pathlib import Path

import numba
import numpy as np

import tilewright as tw

work = {"op": "dense", "m": 67, "n": 101, "k": 53, "activation": "relu"}
x, w, bias = (np.ones(shape, np.float32) for shape in [(67, 53), (53, 101), (101,)])

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "layer.py").write_text(tw.lookup(work, format="numba").export("numba"))
    sys.path.append(folder)
    layer = importlib.import_module("layer")

kernel = layer.kernel


@numba.njit
def largest(x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> float:
    return float(kernel(x, w, bias).max())


print(largest(x, w, bias))
