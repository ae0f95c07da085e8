"""Callable kernels, one class for each kind of hardware."""

from tensor_ir.targets.gpu import GpuTarget
from tuner.answer import Answer
from tuner.backends.cpu.kernel import CpuKernel
from tuner.backends.cuda.kernel import GpuKernel
from tuner.kernels import Kernel


def kernel_for(answer: Answer) -> Kernel:
    return GpuKernel(answer) if isinstance(answer.task.target, GpuTarget) else CpuKernel(answer)
