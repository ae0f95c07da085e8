"""What this machine is, and how much of it this process may use."""

import functools
import math
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from tensor_ir.errors import TargetError
from tensor_ir.targets.cpu import FEATURES, KIB, MIB, Target
from tilewright_runtime.affinity import allowed_cpus

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_USUAL_CACHES = {1: 32 * KIB, 2: 512 * KIB}


def host_target() -> Target:
    cores = usable_cores()
    return replace(_hardware(), cores=cores, threads=cores)


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores in the affinity mask, or fewer if a cgroup's CPU quota allows fewer."""
    allowed = [float(len(allowed_cpus()))]
    for folder in _cgroup_folders("cpu", cgroups, membership):
        words = _read(folder / "cpu.max").split()
        words = words or [_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        if len(words) == 2 and all(word.isdigit() for word in words):
            allowed.append(int(words[0]) / int(words[1]))
    return max(1, math.floor(min(allowed)))


def available_memory_bytes(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    available = [int(psutil.virtual_memory().available)]
    for folder in _cgroup_folders("memory", cgroups, membership):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # Only anonymous memory counts as used: the page cache gives way.
            used = re.search(r"^(?:anon|total_rss) (\d+)", _read(folder / "memory.stat"), re.M)
            available.append(max(0, int(limit) - int(used[1] if used else 0)))
    return min(available)


def _cgroup_folders(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """This process's group and its ancestors, since any of them may set the limit."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2, or v1
            group = Path(path.lstrip("/"))
            yield from (cgroups / controllers / part for part in (group, *group.parents))


@functools.cache
def _hardware() -> Target:
    from llvmlite import binding  # here, so that presets work without loading LLVM

    architecture = _ARCHITECTURES.get(platform.machine().lower())
    if architecture is None or os.name != "posix":
        raise TargetError(
            f"kernels run on Linux and macOS on x86-64 and 64-bit Arm, not on "
            f"{platform.system()} {platform.machine()}; name a target such as cpu:avx2 for lookups"
        )
    try:
        reported = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system
        reported = {}
    baseline, *optional = FEATURES[architecture]
    features = (baseline, *(feature for feature in optional if reported.get(feature)))
    cpu = binding.get_host_cpu_name()
    model = re.search(r"^model name\s*:(.+)", _read(Path("/proc/cpuinfo")), re.M)
    name = model[1] if model else _sysctl("machdep.cpu.brand_string")
    name = " ".join(re.findall(r"[!-~]+", name)) or cpu
    caches = _USUAL_CACHES | _cache_sizes()
    l3_bytes = caches.get(3, caches[2])
    return Target(name, architecture, cpu, features, caches[1], caches[2], l3_bytes, 1, 1)


def _cache_sizes() -> dict[int, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"(\d+)([KM])", _read(folder / "size"))
        if size and int(size[1]) and _read(folder / "type") != "Instruction":
            sizes[int(_read(folder / "level"))] = int(size[1]) * (KIB if size[2] == "K" else MIB)
    for level, key in enumerate(("l1dcachesize", "l2cachesize", "l3cachesize"), start=1):
        if (value := _sysctl(f"hw.{key}")).isdigit() and int(value):
            sizes[level] = int(value)
    return sizes


def _sysctl(key: str) -> str:
    if platform.system() != "Darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", key]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
