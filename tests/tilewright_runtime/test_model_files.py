"""A saved model comes back whole, or is refused with the reason."""

import errno
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tensor_ir.trial import Roofline
from tests.linked_models import Draft, random_array, residual_model
from tests.tilewright_runtime.test_standing_alone import ROOT, tilewright_packages
from tilewright_runtime.cpu.native import Runtime, RuntimeCode
from tilewright_runtime.errors import InputError, TargetError
from tilewright_runtime.model import files, load

FEED = {"x": random_array(64, 96)}

APPLICATION = """
import sys
import numpy as np
from tilewright_runtime.cpu import native
from tilewright_runtime.model import load
native.compile_object = None
np.save("y.npy", load("model.tw").run({"x": np.load("x.npy")})[0])
print(*{name.partition(".")[0] for name in sys.modules})
"""


@pytest.fixture
def saved(tmp_path):
    residual_model()[0].save(tmp_path / "model.tw")
    return tmp_path / "model.tw"


def model_without_layers():
    draft = Draft()
    return draft.link(y=draft.input("x", 64, 96))


def test_a_loaded_model_is_the_same_model(tmp_path):
    path, again = tmp_path / "model.tw", tmp_path / "again.tw"
    for model in (residual_model(roofline=Roofline(1e11, 2e10))[0], model_without_layers()):
        model.save(str(path))
        loaded = load(path)
        assert (loaded.inputs, loaded.outputs) == (model.inputs, model.outputs)
        np.testing.assert_array_equal(loaded.run(FEED), model.run(FEED))
        np.testing.assert_array_equal(list(loaded.trace(FEED)), list(model.trace(FEED)))
        loaded.save(again)
        assert again.read_bytes() == path.read_bytes()


def test_weights_are_mapped_and_aligned(saved):
    weights = files.read_file(saved).weights
    assert not weights.flags.owndata and not weights.flags.writeable
    assert weights.ctypes.data % 4096 == 0


def test_loading_compiles_nothing_and_imports_only_the_runtime(saved):
    folder, environment = saved.parent, os.environ | {"PYTHONPATH": str(ROOT)}
    np.save(folder / "x.npy", FEED["x"])
    command = [sys.executable, "-c", APPLICATION]
    imported = subprocess.check_output(command, cwd=folder, env=environment, text=True).split()
    unwanted = tilewright_packages() | {"onnx", "torch", "sqlalchemy", "ml_dtypes"}
    assert set(imported) & unwanted == {"tilewright_runtime"}
    np.testing.assert_array_equal(np.load(folder / "y.npy"), residual_model()[0].run(FEED)[0])


def test_a_runtime_from_another_release_is_compiled_again(saved):
    contents = files.read_file(saved)
    stored = RuntimeCode(contents.details["runtime_checksum"], contents.objects[-1])
    other = stored._replace(text_checksum=stored.text_checksum + 1, code=b"")
    assert Runtime(other).compiled == stored


def test_a_truncated_or_extended_file_is_refused(saved):
    data = saved.read_bytes()
    for length in (1, 8, 39, 40, 500, len(data) // 2, len(data) - 1):
        saved.write_bytes(data[:length])
        with pytest.raises(InputError, match=r"model\.tw is truncated"):
            load(saved)
    saved.write_bytes(data + b"\n")
    with pytest.raises(InputError, match="is damaged"):
        load(saved)


def test_a_changed_bit_anywhere_is_refused(saved):
    data = saved.read_bytes()
    for place in (*range(48), *range(48, len(data), 1999), len(data) - 1):
        saved.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(InputError, match=r"damaged|truncated|newer release|not a compiled"):
            load(saved)


def test_other_kinds_of_file_are_refused(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("hello")
    os.mkfifo(tmp_path / "pipe")
    reasons = {
        "empty": "is empty",
        "text": "is not a compiled Tilewright model",
        "pipe": "not a regular file",
        ".": "not a regular file",
        "absent": "No such file",
    }
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=reason):
            load(tmp_path / name)
    with pytest.raises(InputError, match="given by its path, not by 3"):
        load(3)


def test_a_file_from_a_newer_release_is_refused(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 99)
        residual_model()[0].save(saved)
    with pytest.raises(InputError, match="from a newer release: it has format version 99"):
        load(saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "riscv64"}, "was compiled for .* on riscv64"),
        ({"system": "plan9"}, "was compiled for plan9"),
        ({"features": ("avx1024",)}, r"instructions that this processor lacks \(avx1024\)"),
    ],
)
def test_a_file_for_another_processor_is_refused(saved, changes, message):
    manifest, *rest = files.read_file(saved)
    manifest = replace(manifest, processor=replace(manifest.processor, **changes))
    files.write_file(saved, files.Contents(manifest, *rest))
    with pytest.raises(TargetError, match=message):
        load(saved)


def test_saving_over_a_file_keeps_its_links_its_mode_and_those_who_run_it(saved):
    running, link = load(saved), saved.with_name("link.tw")
    link.symlink_to(saved)
    saved.chmod(0o600)
    model_without_layers().save(link)
    np.testing.assert_array_equal(running.run(FEED), residual_model()[0].run(FEED))
    np.testing.assert_array_equal(load(saved).run(FEED), [FEED["x"]])
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o600


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, model = saved.read_bytes(), model_without_layers()
    for path, reason in ((saved.parent, "not a regular file"), (saved / "x", "Not a directory")):
        with pytest.raises(InputError, match=reason):
            model.save(path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match=r"cannot save the model as .*: No space left"):
        model.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
