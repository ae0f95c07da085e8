"""`tilewright compile --format c`: the library is built with a C compiler, and run."""

import ctypes
import subprocess

import numpy as np
import pytest
from typer.testing import CliRunner

import tilewright as tw
from tests.building import require_program
from tests.codegen.consumers import STRICT, check_call, misaligned
from tests.tilewright.test_models import NETWORK, saved
from tilewright.cli.main import app

# Of its outputs, one is an integer, one an input and one the same as another.
LOOKUP = """
lookup (int64[5] ids, float[5,8] "a/b") => (float[5,8] y, int64[5] best, float[5,8] same, float[5,8] again) {
    rows = Gather(table, ids)
    mixed = MatMul(rows, w)
    y = Add(mixed, "a/b")
    best = ArgMax <axis = 1, keepdims = 0> (y)
    same = Identity("a/b")
    again = Identity(y)
}"""


def compile_to_c(path, *options):
    words = ["compile", path, "--format", "c", "--output", path.parent / "library", *options]
    CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    return path.parent / "library"


def built(folder, compiler, *flags):
    sources = sorted(folder.glob("*.c"))
    check_call(require_program(compiler), *STRICT, *flags, *sources, "-o", folder / "built", "-lm")
    return folder / "built"


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    path = saved(tmp_path_factory.mktemp("lookup"), LOOKUP, table=(11, 8), w=(8, 8))
    # The program and the shared library are one file, so that the C compiler runs once.
    return path, built(compile_to_c(path), "gcc", "-fopenmp", "-fPIC", "-shared")


def test_the_library_computes_what_the_model_does_and_reports_a_bad_index(lookup):
    path, shared = lookup
    model, run = tw.compile_model(path), ctypes.CDLL(str(shared)).tw_model_run
    feed = {"ids": np.array([3, -1, 0, 10, 3]), "a/b": np.arange(40, dtype="f4").reshape(5, 8) / 40}
    outputs = [np.zeros(tensor.shape, tensor.dtype) for tensor in model.outputs]
    weights = misaligned(np.fromfile(shared.with_name("tw_model.weights"), np.uint8))
    arena = misaligned(np.full(model.arena_bytes + 64, 255, np.uint8))
    arrays = (*feed.values(), *outputs, weights, arena)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    assert run(*pointers) == 0
    for ours, expected in zip(outputs, model.run(feed), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)
    feed["ids"][2] = 11
    assert run(*pointers) == 1
    assert "const int64_t *in_ids, const float *in_1," in shared.with_name("tw_model.h").read_text()


@pytest.mark.parametrize(
    "flags",
    [
        ("gcc", "-DTW_PORTABLE"),
        pytest.param(("gcc", "-fopenmp"), marks=pytest.mark.slow),
        pytest.param(("clang",), marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_the_example_checks_its_stored_answer(lookup, flags, tmp_path):
    for file in lookup[1].parent.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    program, weights = built(tmp_path, *flags), tmp_path / "tw_model.weights"
    assert "the outputs are right" in check_call(program, tmp_path)
    for spoiled, complaint in ((bytes(weights.stat().st_size), "WRONG"), (b"", "cut short")):
        weights.write_bytes(spoiled)
        done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode and complaint in done.stdout + done.stderr


@pytest.mark.slow
def test_a_convolutional_network_is_right_in_c(tmp_path):
    path = saved(tmp_path, NETWORK, w1=(8, 4, 3, 3), w2=(8, 8, 1, 1), w3=(72, 5))
    folder = compile_to_c(path, "--dim", "batch=2")
    assert "the outputs are right" in check_call(built(folder, "gcc", "-fopenmp"), folder)


@pytest.mark.slow
def test_a_model_without_layers_only_copies(tmp_path):
    folder = compile_to_c(saved(tmp_path, "copy (float[3] x) => (float[3] y) { y = Identity(x) }"))
    assert "the outputs are right" in check_call(built(folder, "gcc"), folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--format", "rust"], "unknown model format 'rust'"),
        (["--target", "cuda:h100"], "--format c is for CPU targets"),
        (["--output", __file__], "it is not a folder"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_model_is_read(tmp_path, options, cause):
    with pytest.raises(tw.InputError, match=cause):
        compile_to_c(tmp_path / "absent.onnx", *options)
