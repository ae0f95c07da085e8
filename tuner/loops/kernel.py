"""The kernel of a loop nest, which is called just as its function is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from codegen.loops.binary import build
from codegen.loops.numba_kernels import numba_kernel
from tensor_ir.errors import ArgumentError, shown
from tensor_ir.loops.plan import LoopPlan
from tensor_ir.loops.program import LoopNest
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import require_runnable
from tilewright_runtime.caching import cached_property
from tilewright_runtime.cpu.functions import DECLINED, CompiledFunction
from tilewright_runtime.forks import postponing_forks
from tuner.kernels import Kernel


class LoopKernel(Kernel):
    """A kernel that changes its arguments in place, and returns what its function returns.

    Arrays that are strided or overlap are handed to Numba.
    """

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        nest = self._nest
        named |= {} if out is None else {"out": out}
        rest = nest.parameters[len(inputs) :]
        given = dict(nest.fixed) | self._fixed | named
        if len(inputs) > len(nest.parameters) or not set(named) <= set(rest) <= set(given):
            raise ArgumentError(f"the kernel takes {', '.join(nest.parameters)}, each once")
        arguments = [*inputs, *(given[name] for name in rest)]
        if self._compiled and (result := self._compiled(arguments)) is not DECLINED:
            return result
        return self._by_numba(*self._checked(arguments))

    def bind(self, /, **inputs: Any) -> Kernel:
        raise ArgumentError("a kernel of plain loops has no constants to bind; pass every argument")

    def _checked(self, arguments: Sequence[Any]) -> list[Any]:
        """Gives the arguments with scalars in their dtypes, or refuses those of another shape or dtype."""
        nest, values = self._nest, dict(zip(self._nest.parameters, arguments, strict=True))
        for name, fixed in nest.fixed:
            if not isinstance(values[name], int | np.integer) or values[name] != fixed:
                raise ArgumentError(
                    f"the kernel is for {name} = {fixed}, not {shown(values[name])}"
                )
        for tensor in nest.arguments:
            value = values[tensor.name]
            if not tensor.shape and isinstance(value, int | float | np.number | np.bool_):
                values[tensor.name] = tensor.array_dtype.type(value)
            elif not isinstance(value, np.ndarray) or (value.shape, value.dtype) != (
                tensor.shape,
                tensor.array_dtype,
            ):
                found = (
                    f"{value.dtype}{list(value.shape)}"
                    if isinstance(value, np.ndarray)
                    else shown(value)
                )
                raise ArgumentError(
                    f"{tensor.name} must be {tensor.dtype}{list(tensor.shape)}, not {found}"
                )
            elif tensor in nest.outputs and not value.flags.writeable:
                raise ArgumentError(f"{tensor.name} is written, so it cannot be read-only")
        return list(values.values())

    @property
    def _nest(self) -> LoopNest:
        return cast(LoopNest, self.workload.program)

    @property
    def _numba(self) -> str:
        return self.schedule.loops.numba if self.schedule.loops else ""

    @cached_property
    @postponing_forks()
    def _compiled(self) -> CompiledFunction | None:
        require_runnable(self.target, host_target(), "run a kernel")
        if self._numba:
            return None
        return CompiledFunction(self._nest.signature, build(cast(LoopPlan, self._answer.plan)))

    def _by_numba(self, *arguments: Any) -> Any:
        arrays = [x for x in arguments if isinstance(x, np.ndarray)]
        overlap = any(np.may_share_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])
        kind = "serial" if overlap else self._numba or "serial"
        if kind not in self._numba_kernels:
            self._numba_kernels[kind] = numba_kernel(self._nest.source, kind)
        return self._numba_kernels[kind](*arguments)

    @cached_property
    def _numba_kernels(self) -> dict[str, Callable[..., Any]]:
        return {}
