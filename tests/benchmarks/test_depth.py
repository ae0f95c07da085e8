"""The benchmark of depth compiles models whose layers grow and whose kernels do not."""

import onnx
import pytest

import tilewright as tw
from benchmarks.depth import stack


@pytest.mark.slow
def test_blocks_add_layers_but_no_kernels(tmp_path):
    onnx.save(stack(3), path := tmp_path / "stack.onnx")
    kernels = [step.kernel for step in tw.compile_model(path).manifest.steps]
    assert kernels == 3 * kernels[: len(kernels) // 3]
