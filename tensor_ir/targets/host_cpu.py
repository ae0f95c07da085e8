"""Describes this machine's processor as a target."""

import functools
import platform
import re
import subprocess
from dataclasses import replace
from pathlib import Path

from tensor_ir.byte_sizes import KIB, MIB
from tensor_ir.targets.cpu import FEATURES, Target
from tilewright_runtime.machine import host_architecture, read_system_file, usable_cores

_USUAL_CACHES = {1: 32 * KIB, 2: 512 * KIB}  # for a system that does not report them


def host_target() -> Target:
    """Describes this machine's processor, with a thread for each core that this process may use."""
    cores = usable_cores()
    return replace(_hardware(), cores=cores, threads=cores)


@functools.cache
def _hardware() -> Target:
    from llvmlite import binding  # here, so that presets work without loading LLVM

    architecture = host_architecture()
    try:
        reported = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system
        reported = {}
    baseline, *optional = FEATURES[architecture]
    features = (baseline, *(feature for feature in optional if reported.get(feature)))
    cpu = binding.get_host_cpu_name()
    model = re.search(r"^model name\s*:(.+)", read_system_file(Path("/proc/cpuinfo")), re.M)
    name = model[1] if model else _sysctl("machdep.cpu.brand_string")
    name = " ".join(re.findall(r"[!-~]+", name)) or cpu
    caches = _USUAL_CACHES | _cache_sizes()
    l3_bytes = caches.get(3, caches[2])
    return Target(name, architecture, cpu, features, caches[1], caches[2], l3_bytes, 1, 1)


def _cache_sizes() -> dict[int, int]:
    """Gives the bytes of each level of data cache that Linux or macOS reports."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"(\d+)([KM])", read_system_file(folder / "size"))
        if size and int(size[1]) and read_system_file(folder / "type") != "Instruction":
            sizes[int(read_system_file(folder / "level"))] = int(size[1]) * (
                KIB if size[2] == "K" else MIB
            )
    for level, key in enumerate(("l1dcachesize", "l2cachesize", "l3cachesize"), start=1):
        if (value := _sysctl(f"hw.{key}")).isdigit() and int(value):
            sizes[level] = int(value)
    return sizes


def _sysctl(key: str) -> str:
    if platform.system() != "Darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", key]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
