"""A model that was saved in any released format opens, and gives right values."""

import sys

import numpy as np
import pytest
from scipy.special import softmax

import tilewright as tw
from tests.release.recording.saved_model import FOLDER, TABLE, TOKENS, WEIGHT
from tilewright_runtime.machine import host_architecture
from tilewright_runtime.model.files import FORMAT_VERSION, read_file

pytestmark = pytest.mark.parametrize(
    "path",
    [FOLDER / f"format_{version}.tw" for version in range(1, FORMAT_VERSION + 1)],
    ids=lambda path: path.stem,
)


def test_it_is_read_whole_on_any_machine(path):
    contents = read_file(path)
    manifest = contents.manifest
    assert (contents.runtime, manifest.processor.features) == ("cpu", ("sse2",))
    (ids,) = (tensor.resized({"tokens": TOKENS}) for tensor in manifest.inputs)
    assert (ids.name, ids.shape, ids.dtype) == ("ids", (TOKENS,), "int64")
    assert manifest.sizing.dims == (() if path.stem == "format_1" else (("tokens", 1, TOKENS),))
    assert [output.tensor.name for output in manifest.outputs] == ["y", "same"]
    assert all(code.startswith(b"\x7fELF") for code in contents.objects)
    assert (
        np.isin(np.append(TABLE, WEIGHT).round(4), contents.weights.view("f4").round(4)).mean()
        > 0.99
    )


@pytest.mark.skipif(
    (sys.platform, host_architecture()) != ("linux", "x86_64"), reason="it holds x86-64 code"
)
def test_its_kernels_run_on_todays_runtime(path):
    model, ids = tw.load(path), np.arange(TOKENS) % len(TABLE)
    y, same = model.run({"ids": ids})
    np.testing.assert_allclose(y, softmax(TABLE[ids] @ WEIGHT.astype(float), axis=1), atol=1e-5)
    assert np.array_equal(same, ids)
    if model.dims:
        np.testing.assert_allclose(model.run({"ids": ids[:5]})[0], y[:5], atol=1e-5)
    assert len(model.profile({"ids": ids}, runs=1).layers) == len(model.manifest.steps)
    with pytest.raises(tw.InputError, match="an index was out of range"):
        model.run({"ids": ids + 1})
