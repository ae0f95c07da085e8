"""Builds a looked-up schedule with Halide."""

import importlib
import sys
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw

work = {"op": "dense", "m": 67, "n": 101, "k": 53, "activation": "relu"}
x, w, bias = (np.ones(shape, np.float32) for shape in [(67, 53), (53, 101), (101,)])

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "layer.py").write_text(tw.lookup(work, format="halide").export("halide"))
    sys.path.append(folder)
    layer = importlib.import_module("layer")

run = layer.build()
print(run(x, w, bias)[0, 0])
