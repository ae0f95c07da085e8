"""Which hardware can measure for which target."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from tensor_ir.errors import TargetError
from tensor_ir.targets.cpu import PRESETS, Target
from tensor_ir.targets.gpu import GPU_PRESETS, GpuTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import AnyTarget, resolve_target, target_from_json

ANY_GPU: Literal["cuda"] = "cuda"  # what someone with no GPU of their own asks for
Wanted: TypeAlias = AnyTarget | Literal["cuda"]


def wanted_to_json(wanted: Wanted) -> Any:
    return wanted if isinstance(wanted, str) else wanted.to_json()


def wanted_from_json(value: Any) -> Wanted:
    return ANY_GPU if value == ANY_GPU else target_from_json(value)


def is_hardware_id(description: object) -> bool:
    return isinstance(description, str) and re.fullmatch("[0-9a-f]{32}", description) is not None


def known_hardware(others: Iterable[AnyTarget]) -> dict[str, AnyTarget]:
    """By id: this machine's CPU, the others, and the presets."""
    everything = host_target(), *others, *PRESETS.values(), *GPU_PRESETS.values()
    return {hardware.key: hardware for hardware in everything}


def resolve_among(
    description: object, threads: object, others: Callable[[], Iterable[AnyTarget]]
) -> AnyTarget:
    """Like `resolve_target`, and it also takes the id of known hardware."""
    if is_hardware_id(description):
        found = known_hardware(others()).get(str(description))
        if found is None:
            raise TargetError(f"no worker or stored result has hardware with the id {description}")
        description = replace(found, threads=found.cores) if isinstance(found, Target) else found
    return resolve_target(description, threads)


def served_as(wanted: Wanted, hardware: AnyTarget) -> AnyTarget | None:
    """The target that results measured on this hardware are stored for; None if it does not match.

    A CPU preset names an instruction set, so any machine with it will do. A GPU preset names a
    product, whose boards differ, so results go under the board that measured them.
    """
    if isinstance(wanted, Target):
        if not isinstance(hardware, Target) or wanted.threads > hardware.cores:
            return None
        is_preset = wanted.name in PRESETS and wanted.runs_on(hardware)
        return wanted if is_preset or wanted.key == hardware.key else None
    if not isinstance(hardware, GpuTarget):
        return None
    if isinstance(wanted, str) or wanted == hardware:
        return hardware
    product = wanted.name.removeprefix("cuda:").replace("rtx", "")
    is_product = product in hardware.name.lower().replace("-", " ").split()
    return hardware if wanted.name in GPU_PRESETS and is_product else None


def first_served(wanted: Wanted, hardware: Iterable[AnyTarget]) -> AnyTarget | None:
    return next(filter(None, (served_as(wanted, one) for one in hardware)), None)


def waiting_for(wanted: Wanted, hardware: Iterable[AnyTarget]) -> str | None:
    """In words, if none of this hardware matches."""
    present = list(hardware)
    if first_served(wanted, present):
        return None
    needed = "any NVIDIA GPU" if isinstance(wanted, str) else _named(wanted)
    others = "; ".join(dict.fromkeys(map(_named, present)))
    return f"a worker with {needed}. " + (
        f"Those present have {others}" if others else "None is present"
    )


def _named(target: AnyTarget) -> str:
    return str(target) if target.name in (*PRESETS, *GPU_PRESETS) else f"{target}, id {target.key}"
