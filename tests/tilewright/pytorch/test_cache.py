"""Compiled code is kept on disk, and is used again only for the same graph, target and schedules."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw

pytestmark = pytest.mark.slow

SECOND_PROCESS = """
import json, sys, torch
from tilewright.pytorch import judging
judging._SLOWEST_KEPT_RATIO = float("inf")
torch.set_grad_enabled(False)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
fast, x = torch.compile(model, backend="tilewright"), torch.randn(4, 8)
fast(x)
torch.testing.assert_close(fast(x), model(x))
import tilewright
reasons = [row.reason for row in tilewright.torch_reports()[0].rows]
print(json.dumps([reasons, [m for m in ("codegen", "sqlalchemy", "onnx") if m in sys.modules]]))
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache" / "pytorch"


@pytest.fixture
def compiles(torch, counts):
    """Says whether a model has to be compiled, where PyTorch itself has kept nothing."""

    def compiles(model, x, **options):
        torch.compiler.reset()
        lookups, fast = counts.lookups, torch.compile(model, backend="tilewright", options=options)
        fast(x)
        runs = counts.runs
        torch.testing.assert_close(fast(x), model(x), check_stride=True)
        assert counts.runs > runs
        return counts.lookups > lookups

    return compiles


def test_a_second_process_has_its_own_weights_and_loads_no_compiler(torch, db_path):
    tw.tune({"op": "matmul", "m": 4, "n": 4, "k": 4}, trials=1, db=db_path)

    def run():
        command = [sys.executable, "-c", SECOND_PROCESS]
        root = Path(tw.__file__).parents[1]
        return json.loads(
            subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout
        )

    assert run() == [[None], ["codegen", "sqlalchemy"]]
    assert run() == [[None], []]


def test_all_that_the_code_depends_on_is_in_the_key(torch, compiles, monkeypatch, db_path):

    def model(slope=0.1):
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LeakyReLU(slope))

    x = torch.randn(4, 4)
    assert compiles(model(), x, threads=1) and not compiles(model(), x, threads=1)
    assert compiles(model(0.2), x, threads=1)
    assert compiles(model(), x[:3], threads=1)
    assert compiles(model(), x.t(), threads=1)
    assert compiles(model().double(), x.double(), threads=1)
    assert compiles(model(), x, threads=2)
    assert compiles(model(), x, threads=1, precision="tf32")
    assert not compiles(model(), x, threads=1)
    for size in (4, 5):
        tw.tune({"op": "matmul", "m": size, "n": 4, "k": 4}, trials=1, db=db_path)
        assert compiles(model(), x, threads=1) and not compiles(model(), x, threads=1)
    monkeypatch.setattr("tilewright.code_cache.release_digest", lambda: "another")
    assert compiles(model(), x, threads=1)


def test_a_region_that_was_slower_is_timed_again_without_compiling(torch, compiles, monkeypatch):
    from tilewright.pytorch import judging

    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    with monkeypatch.context() as busy:
        busy.setattr(judging, "_SLOWEST_KEPT_RATIO", 0)
        for _ in range(2):
            torch.compiler.reset()
            torch.compile(model, backend="tilewright")(x)
            assert [row.reason for row in tw.torch_reports()[-1].rows] == ["it is slower"]
    assert not compiles(model, x)
    monkeypatch.setattr(judging, "_SLOWEST_KEPT_RATIO", 0)
    assert not compiles(model, x)


def test_nothing_is_kept_from_a_call_that_could_not_check_a_region(torch, compiles, monkeypatch):
    from tilewright.pytorch.steps import RegionStep

    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    with monkeypatch.context() as not_finite:
        not_finite.setattr(RegionStep, "compiled_results", lambda step, tensors: None)
        torch.compile(model, backend="tilewright")(x)
    assert compiles(model, x)


def test_a_damaged_file_is_compiled_again(torch, compiles, folder):
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    compiles(model, x)
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-9], whole[:-500] + bytes([whole[-500] ^ 1]) + whole[-499:]):
        file.write_bytes(damaged)
        assert compiles(model, x)
    assert not compiles(model, x)


def test_a_folder_that_cannot_be_written_costs_only_a_warning(torch, compiles, folder, caplog):
    folder.parent.write_text("no folder")
    assert compiles(torch.nn.Linear(4, 4), torch.randn(2, 4))
    assert "Compiled code is not kept in" in caplog.text


def test_the_files_that_were_used_longest_ago_make_room(torch, compiles, folder, monkeypatch):

    model, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
    compiles(model, x[:1]), compiles(model, x[:2]), compiles(model, x[:1])
    monkeypatch.setattr(
        "tilewright.code_cache._MOST_BYTES", 1.3 * sum(f.stat().st_size for f in folder.iterdir())
    )
    assert compiles(model, x) and not compiles(model, x[:1]) and compiles(model, x[:2])
