"""Which of a fleet's hardware can measure for which target."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tensor_ir.errors import TargetError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import KINDS, all_presets, resolve_target, target_from_json

# What a job asks for: a target, or the name of a kind. Someone who has no GPU asks for "cuda", and
# gets whichever one a worker has.
Wanted: TypeAlias = BaseTarget | str


def wanted_to_json(wanted: Wanted) -> Any:
    return wanted if isinstance(wanted, str) else wanted.to_json()


def wanted_from_json(value: Any) -> Wanted:
    return value if isinstance(value, str) and value in KINDS else target_from_json(value)


def is_hardware_id(description: object) -> bool:
    """Says whether a caller's `target` has the form of a target's key."""
    return isinstance(description, str) and re.fullmatch("[0-9a-f]{32}", description) is not None


def is_absent_kind(description: object) -> bool:
    """Says whether a caller's `target` names a kind of hardware that this machine does not have."""
    if not isinstance(description, str) or description not in KINDS:
        return False
    try:
        KINDS[description].host()
    except TargetError:
        return True
    return False


def any_of_kind(name: str, threads: object) -> Wanted:
    """Asks for whichever hardware of a kind a worker has. Such a request cannot set the threads."""
    if threads is not None:
        raise TargetError(f"threads is for CPU targets; leave it out for {name}")
    return name


def known_hardware(others: Iterable[BaseTarget]) -> dict[str, BaseTarget]:
    """Gives this machine's CPU, the others and the presets, by id."""
    everything = host_target(), *others, *all_presets().values()
    return {hardware.key: hardware for hardware in everything}


def resolve_among(
    description: object, threads: object, others: Callable[[], Iterable[BaseTarget]]
) -> BaseTarget:
    """Does what `resolve_target` does, and also takes the id of known hardware."""
    if is_hardware_id(description):
        found = known_hardware(others()).get(str(description))
        if found is None:
            raise TargetError(f"no worker or stored result has hardware with the id {description}")
        description = found.using_all_cores()
    return resolve_target(description, threads)


def served_as(wanted: Wanted, hardware: BaseTarget) -> BaseTarget | None:
    """Gives the target that timings from this hardware are stored under, or None if it will not do."""
    if isinstance(wanted, str):
        return hardware if hardware.kind == wanted else None
    return wanted.measured_on(hardware) if hardware.kind == wanted.kind else None


def first_served(wanted: Wanted, hardware: Iterable[BaseTarget]) -> BaseTarget | None:
    """Gives `served_as` for the first hardware that will do."""
    return next(filter(None, (served_as(wanted, one) for one in hardware)), None)


def waiting_for(wanted: Wanted, hardware: Iterable[BaseTarget]) -> str | None:
    """Says in words what a job is waiting for, or gives None if some of this hardware will do."""
    present = list(hardware)
    if first_served(wanted, present):
        return None
    needed = f"any {KINDS[wanted].noun}" if isinstance(wanted, str) else _named(wanted)
    others = "; ".join(dict.fromkeys(map(_named, present)))
    return f"a worker with {needed}. " + (
        f"Those present have {others}" if others else "None is present"
    )


def _named(target: BaseTarget) -> str:
    return str(target) if target.name in all_presets() else f"{target}, id {target.key}"
