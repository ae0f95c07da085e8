"""This machine as a site."""

import functools
import socket

from codegen.cuda.compiler import import_nvrtc
from measure.gpu.measurer import GpuMeasurer
from measure.measurer import Measurer
from search_space.errors import TargetError
from search_space.gpu.host import host_gpu
from search_space.gpu.target import GpuTarget
from search_space.host import host_target
from search_space.program import Program
from search_space.task import AnyTarget, Task


def local_measurer(program: Program, target: AnyTarget) -> Measurer:
    return (GpuMeasurer if isinstance(target, GpuTarget) else Measurer)(program, target)


@functools.cache
def usable_gpu() -> GpuTarget | None:
    try:
        gpu = host_gpu()
        import_nvrtc()
    except TargetError:
        return None
    return gpu


class LocalSite:
    is_one_machine = True

    def workers(self) -> dict[str, AnyTarget]:
        devices = filter(None, [host_target(), usable_gpu()])
        return {f"{socket.gethostname()}/{device.kind}": device for device in devices}

    def measurer(self, task: Task, hardware: AnyTarget) -> Measurer:
        return local_measurer(task.workload.program, task.target)
