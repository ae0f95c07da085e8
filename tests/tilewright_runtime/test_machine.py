"""Tests the count of the cores and the memory that a container leaves this process."""

import os

import pytest

from tilewright_runtime import machine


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
    assert machine.usable_cores(*fake_cgroups(tmp_path, membership, files)) == cores


def test_available_memory_respects_cgroups(tmp_path):
    files = {"memory.max": "5000", "memory.stat": "file 900\nanon 1200\n"}
    assert machine.available_memory_bytes(*fake_cgroups(tmp_path, "0::/", files)) == 3800
