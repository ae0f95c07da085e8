"""This machine as the place where candidates are measured."""

import functools
import socket

from measure.measurer import Measurer
from tensor_ir.errors import TargetError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tuner.backends import BACKENDS, backend_for


class LocalSite:
    """Offers this machine's processor and devices in the way that a fleet offers its workers."""

    is_one_machine = True

    def workers(self) -> dict[str, BaseTarget]:
        usable = (BACKENDS[kind].tuning_hardware() for kind in BACKENDS if _is_usable(kind))
        return {f"{socket.gethostname()}/{hardware.kind}": hardware for hardware in usable}

    def measurer(self, task: Task, hardware: BaseTarget) -> Measurer:
        return backend_for(task.target).measurer(task.workload.program, task.target)


@functools.cache
def _is_usable(kind: str) -> bool:
    """Says whether this machine can tune for a kind of hardware. Finding that it cannot takes long."""
    try:
        BACKENDS[kind].tuning_hardware()
    except TargetError:
        return False
    return True
