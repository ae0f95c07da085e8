"""The backends, and the one place that chooses between them.

A backend is all that one kind of hardware needs; `protocol.Backend` lists the parts. To add one, write a
folder beside `cpu` and `cuda`, and register it below.
"""

from typing import Any

from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import KINDS
from tuner.answer import Answer
from tuner.backends.cpu import CpuBackend
from tuner.backends.cuda import CudaBackend
from tuner.backends.protocol import Backend
from tuner.kernels import Kernel

BACKENDS: dict[str, Backend[Any, Any]] = {}  # by the name of their kind


def register(backend: Backend[Any, Any]) -> None:
    """Makes a backend known here, and its targets to the packages below, which read and plan for them."""
    BACKENDS[backend.kind.name] = backend
    KINDS[backend.kind.name] = backend.kind


register(CpuBackend())
register(CudaBackend())


def backend_for(target: BaseTarget) -> Backend[Any, Any]:
    """Gives the backend for a target's kind of hardware."""
    return BACKENDS[target.kind]


def kernel_for(answer: Answer) -> Kernel:
    """Makes an answer callable. Nothing is compiled until the first call."""
    return backend_for(answer.task.target).kernel(answer)
