"""The arguments on which a loop nest's candidates run: the caller's own, or else random ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensor_ir import limits
from tensor_ir.errors import WorkloadError
from tensor_ir.loops.program import LoopNest
from tensor_ir.loops.sites import instance_count
from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.tensors import Tensor

_MOST_INTEGER = 4  # small, so that tests for equality come out both ways


def require_few_instances(nest: LoopNest) -> None:
    """Refuses a nest whose reference could not end within the measurer's time limit."""
    if (count := sum(map(instance_count, nest.body.statements))) > limits.TUNED_INSTANCES:
        raise WorkloadError(
            f"these loops run about {count:.1e} statements, and tuning runs them once as they are written; "
            f"the limit is {limits.TUNED_INSTANCES:.0e}, so tune with fewer steps or a smaller shape"
        )


def save_samples(nest: LoopNest, arguments: Sequence[Any], folder: str) -> LoopNest:
    """Writes a call's arguments to a folder, and gives the nest that is measured on them."""
    by_name = dict(zip(nest.parameters, arguments, strict=True))
    for number, tensor in enumerate(nest.arguments):
        np.save(
            Path(folder, f"{number}.npy"),
            np.array(by_name[tensor.name], tensor.dtype, order="C", copy=None),
        )
    return nest.with_samples(folder)


def samples_of(nest: LoopNest) -> dict[str, Array]:
    """Gives an array for each argument that is not fixed."""
    if nest.samples:
        return {
            t.name: np.load(Path(nest.samples, f"{n}.npy")) for n, t in enumerate(nest.arguments)
        }
    rng = np.random.default_rng(0)
    return {tensor.name: _drawn(tensor, rng) for tensor in nest.arguments}


def _drawn(tensor: Tensor, rng: np.random.Generator) -> Array:
    """Draws positive numbers. A square matrix gets a diagonal that dominates, so that solvers are stable."""
    if tensor.array_dtype.kind != "f":
        most = 2 if tensor.dtype == "bool" else _MOST_INTEGER
        return np.asarray(rng.integers(0, most, tensor.shape, tensor.array_dtype))
    values = np.asarray(rng.random(tensor.shape, tensor.array_dtype))
    if len(tensor.shape) == 2 and tensor.shape[0] == tensor.shape[1]:
        values[np.diag_indices_from(values)] += 2 * len(values)
    return values
