"""Finds this machine's architecture, and how many of its cores and bytes this process may use."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from tilewright_runtime.affinity import allowed_cpus
from tilewright_runtime.errors import TargetError

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


def host_architecture() -> str:
    """Gives "x86_64" or "aarch64", and raises TargetError on a system that cannot run kernels."""
    architecture = _ARCHITECTURES.get(platform.machine().lower())
    if architecture is None or os.name != "posix":
        raise TargetError(
            f"kernels run on Linux and macOS on x86-64 and 64-bit Arm, not on "
            f"{platform.system()} {platform.machine()}; name a target such as cpu:avx2 for lookups"
        )
    return architecture


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Counts the cores in the affinity mask, or gives fewer if a cgroup's CPU quota allows fewer."""
    allowed = [float(len(allowed_cpus()))]
    for folder in _cgroup_folders("cpu", cgroups, membership):
        words = read_system_file(folder / "cpu.max").split()  # the quota, then its period
        if not words:  # cgroup v1 has a file for each
            words = [read_system_file(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if len(words) == 2 and all(word.isdigit() for word in words):
            quota_us, period_us = map(int, words)
            allowed.append(quota_us / period_us)
    return max(1, math.floor(min(allowed)))


def available_memory_bytes(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Gives the memory that the system has available, or less if a cgroup's limit leaves less."""
    import psutil  # here, since a process that only runs a saved model can do without its memory

    available = [int(psutil.virtual_memory().available)]
    for folder in _cgroup_folders("memory", cgroups, membership):
        limit = read_system_file(folder / "memory.max")
        if not limit:  # cgroup v1
            limit = read_system_file(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            available.append(max(0, int(limit) - _used_bytes(folder)))
    return min(available)


def _used_bytes(cgroup: Path) -> int:
    """Gives a cgroup's anonymous memory. The page cache does not count, since it gives way."""
    found = re.search(r"^(?:anon|total_rss) (\d+)", read_system_file(cgroup / "memory.stat"), re.M)
    return int(found[1]) if found else 0


def _cgroup_folders(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, since any may set the limit."""
    for line in read_system_file(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2, or v1
            group = Path(path.lstrip("/"))
            yield from (cgroups / controllers / part for part in (group, *group.parents))


def read_system_file(path: Path) -> str:
    """Gives the text of a file under /proc or /sys, or "" where this system lacks it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
