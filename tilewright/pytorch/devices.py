"""The hardware that a graph's tensors are on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.host_gpu import host_gpu
from tilewright.pytorch.tensors import is_plain
from tilewright_runtime.gpu.arrays import Torch


def device_of(arguments: Sequence[Any]) -> Any:
    """Gives the device that a graph's regions run on: that of its first CUDA tensor, or else the CPU."""
    gpus = (argument.device for argument in arguments if is_plain(argument) and argument.is_cuda)
    return next(gpus, torch.device("cpu"))


def _is_gpu(device: Any) -> bool:
    return bool(device.type == "cuda")


def target_of(device: Any, threads: int) -> BaseTarget:
    """Describes a device, or raises TargetError if no kernel can run on it."""
    if _is_gpu(device):
        return host_gpu(device.index or 0)
    return host_target().with_threads(threads)


def library_of(device: Any) -> Torch | None:
    """Gives what a model needs in order to run on a device's tensors, as `Model.run_at` takes it."""
    return Torch(device) if _is_gpu(device) else None


def made_current(device: Any) -> AbstractContextManager[object]:
    """Makes a GPU the current one for a block, since a model is put on that."""
    return torch.cuda.device(device) if device.index is not None else nullcontext()
