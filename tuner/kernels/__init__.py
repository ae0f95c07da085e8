"""Callable kernels, one class for each kind of hardware."""

from tensor_ir.targets.gpu import GpuTarget
from tuner.answer import Answer
from tuner.kernels.base import Kernel
from tuner.kernels.cpu import CpuKernel
from tuner.kernels.gpu import GpuKernel

__all__ = ["Kernel", "kernel_for"]


def kernel_for(answer: Answer) -> Kernel:
    return GpuKernel(answer) if isinstance(answer.task.target, GpuTarget) else CpuKernel(answer)
