"""This machine as a site."""

import functools
import socket

from codegen.cuda.compiler import import_nvrtc
from measure.gpu.measurer import GpuMeasurer
from measure.measurer import Measurer
from tensor_ir.errors import TargetError
from tensor_ir.program import Program
from tensor_ir.targets.gpu import GpuTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.task import AnyTarget, Task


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
