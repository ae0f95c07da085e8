import json
import os

import pytest

from tensor_ir.errors import TargetError
from tensor_ir.targets import host_cpu as host
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.task import Task, resolve_target
from tests.building import matmul


def test_a_target_survives_json():
    target = resolve_target("cpu", 1)
    assert (
        resolve_target(target.to_json()) == resolve_target(json.dumps(target.to_json())) == target
    )


def test_hardware_and_threads_are_both_in_the_key():
    choices = [("cpu:avx2", 2), ("cpu:avx2", 8), ("cpu:avx512", 2), ("cpu:neon", 2)]
    assert len({Task.parse(matmul(4, 4, 4), *choice).key for choice in choices}) == 4


@pytest.mark.parametrize(
    ("target", "threads", "cause"),
    [
        ("cpu:avx3", None, "did you mean cpu:avx2"),
        ("gpu", None, "known: cpu, cuda, "),
        ("cpu", 0, "threads must be from 1"),
        ("{", None, "not valid JSON"),
        ({"name": "x"}, None, "the target needs architecture"),
        (PRESETS["cpu:avx2"].to_json() | {"cpu": 'x" "y'}, None, "the target's cpu cannot be"),
        (PRESETS["cpu:avx2"].to_json() | {"features": ["neon"]}, None, "unknown feature 'neon'"),
    ],
)
def test_refusals_name_the_cause(target, threads, cause):
    with pytest.raises(TargetError, match=cause):
        resolve_target(target, threads)


def fake_cgroups(folder, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder, folder / "membership"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        (
            "3:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_usable_cores_respect_affinity_and_cgroups(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert host.usable_cores(*fake_cgroups(tmp_path, membership, files)) == cores


def test_available_memory_respects_cgroups(tmp_path):
    files = {"memory.max": "5000", "memory.stat": "file 900\nanon 1200\n"}
    assert host.available_memory_bytes(*fake_cgroups(tmp_path, "0::/", files)) == 3800
