"""`Kernel`: a schedule that can be called."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensor_ir.errors import ArgumentError, alternatives
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.workload import Workload
from tilewright_runtime.tensors import Tensor
from tuner.answer import Answer, Match


class Kernel(ABC):
    """A schedule that can be called with its inputs, in declared order or by name.

    `out=` reuses a buffer. It compiles on first use, and may be called from several threads at once.
    """

    def __init__(self, answer: Answer, fixed: Mapping[str, Any] | None = None) -> None:
        self._answer, self._fixed = answer, dict(fixed or {})
        self._inputs = tuple(t for t in self.workload.inputs if t.name not in self._fixed)
        self._names = tuple(tensor.name for tensor in self._inputs)
        self._outputs = self.workload.outputs

    @abstractmethod
    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """Gives the output, or a tuple if there are several."""

    @abstractmethod
    def bind(self, /, **inputs: Any) -> Kernel:
        """Gives a kernel with these inputs fixed. They are copied now, and constants are packed once."""

    def borrow(self, /, **inputs: Any) -> Kernel:
        """Does what `bind` does, but need not copy. The inputs must not change while the result is in use."""
        return self.bind(**inputs)

    def _unbound(self, name: str) -> Tensor:
        if name not in self._names:
            raise ArgumentError(
                f"the kernel has no unbound input {name}; {alternatives(name, self._names)}"
            )
        return self._inputs[self._names.index(name)]

    def _require_all_outputs(self, outputs: Sequence[Any]) -> None:
        if len(outputs) != len(self._outputs):
            names = ", ".join(tensor.name for tensor in self._outputs)
            raise ArgumentError(
                f"out must give {len(self._outputs)} array(s) ({names}), not {len(outputs)}"
            )

    @property
    def workload(self) -> Workload:
        return self._answer.task.workload

    @property
    def target(self) -> BaseTarget:
        return self._answer.task.target

    @property
    def schedule(self) -> Schedule:
        return self._answer.schedule

    @property
    def match(self) -> Match:
        """How it was found: "exact" (tuned for this very task), "nearest", "predicted" or "given"."""
        return self._answer.match

    @property
    def origin(self) -> Mapping[str, Any] | None:
        """The model that chose a "nearest" or "predicted" schedule, and what that was adapted from."""
        return self._answer.origin

    @property
    def latency_s(self) -> float | None:
        """The re-timed median with constants bound; None unless this very code was measured."""
        return self._answer.latency_s

    @property
    def checked(self) -> bool:
        """Whether this very code was compared with the reference."""
        return self._answer.checked

    @property
    def stale(self) -> bool:
        """Whether it was tuned with another version of the code generator."""
        return self._answer.is_stale

    @property
    def loop_nest(self) -> str:
        return self._answer.loop_nest

    def export(self, format: str, prefix: str | None = None) -> str:
        """Writes this very schedule as text. Its symbols start with `prefix`, or with the name."""
        return self._answer.export(format, prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code and addresses stay behind; a copy compiles again on first use."""
        return type(self), (replace(self._answer), self._fixed)

    def __repr__(self) -> str:
        latency = f", {self.latency_s * 1e3:.4g} ms" if self.latency_s else ""
        return f"<Kernel {self.workload.name}({', '.join(self._names)}): {self.match}{latency}>"


def answer_of(kernel: Kernel) -> Answer:
    """Gives the answer that a kernel was made from, which is not part of the public API."""
    return kernel._answer
