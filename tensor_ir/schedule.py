"""Schedules: frozen, canonical records of every choice that turns a workload into loops.

Reading one from JSON checks only its form. Whether it is legal for a workload and a target is
decided in `tensor_ir.plan`. A key is a digest of the JSON, so the JSON of a schedule must never
change.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

from tensor_ir import limits
from tensor_ir.canonical import digest
from tensor_ir.errors import ScheduleError, shown
from tensor_ir.fields import choice, flag, listed, record, whole_number
from tensor_ir.loops.tree import LoopSchedule
from tensor_ir.rewrites import MAX_REWRITES, REWRITES, canonical_spelling
from tilewright_runtime.caching import cached_property

SCHEDULE_VERSION = 1
MAX_BUFFERS = 8  # of one pack
MAX_LOOPS = 256  # of one stage
MAX_PIECES = 8  # of one schedule

UpTo: TypeAlias = tuple[tuple[str, int], ...]  # the most that some dims may be, sorted by their ids


class LoopKind(StrEnum):
    """The way in which a loop's trips are run."""

    PARALLEL = "parallel"  # CPU threads
    BLOCK = "block"  # GPU thread blocks
    SERIAL = "serial"
    WARP = "warp"  # the warps of a GPU block
    THREAD = "thread"  # the threads of a GPU block, or of a warp
    UNROLL = "unroll"  # copies of the body
    VECTOR = "vector"  # CPU lanes
    MATRIX = "matrix"  # one of the three loops of a tensor-core instruction


class Loop(NamedTuple):
    """A loop, which walks the tile of the previous loop on `axis` in tiles of `step` elements."""

    axis: str
    step: int
    kind: LoopKind = LoopKind.SERIAL


class Pack(NamedTuple):
    """A copy of the stage's `read`-th distinct read into a panel, inside its first `depth` loops."""

    read: int
    depth: int
    # The rest is for a GPU, where a panel lies in shared memory.
    buffers: int = 1  # with more, later panels are fetched while one is in use
    along: str = ""  # the axis that is contiguous in the panel; by default, as in the source
    pad: int = 0  # elements after each row
    swizzle: bool = False  # shuffles the 16-byte pieces of each row over the banks

    def to_json(self) -> dict[str, Any]:
        defaults = self._field_defaults
        return {key: value for key, value in self._asdict().items() if value != defaults.get(key)}

    @staticmethod
    def from_json(value: object) -> Pack:
        fields = _record("a pack", value, ["read", "depth"], list(Pack._field_defaults))
        return Pack(
            _count(fields, "read"),
            _count(fields, "depth"),
            whole_number("buffers", fields.get("buffers", 1), 1, MAX_BUFFERS, ScheduleError),
            _name("along", fields.get("along", "")),
            _count(fields, "pad"),
            _flag(fields, "swizzle"),
        )


class PlaceKind(StrEnum):
    """The ways in which a stage can be placed."""

    ROOT = "root"  # a nest of its own
    INLINE = "inline"  # recomputed wherever it is read
    AT = "at"  # inside the first `depth` loops of `stage`
    WITH = "with"  # like AT, but on the same tile as `stage`, and into its own whole buffer
    EPILOGUE = "epilogue"  # applied to the finished register tile of the reduction `stage`


class Place(NamedTuple):
    """The place where a stage is computed."""

    kind: PlaceKind = PlaceKind.ROOT
    stage: str = ""  # the consumer or sibling in whose nest it runs
    depth: int = 0  # how many of that nest's loops lie around it


ROOT, INLINE = Place(), Place(PlaceKind.INLINE)


class MemoryChoices(NamedTuple):
    """A stage's choices of how its buffer is laid out and accessed. None changes a result."""

    rolling: bool = False  # keep the halo from one trip of the loop that the stage is placed in
    pad_rows: bool = False  # to an odd number of cache lines: aligned, and spread over the sets
    prefetch_bytes: int = 0  # how far ahead of each contiguous access
    stream: bool = False  # write past the caches
    narrow_panels: bool = False  # make panels of constants one vector wide; a tile reads several


PLAIN_MEMORY = MemoryChoices()


@dataclass(frozen=True)
class StageSchedule:
    """The choices for one stage: its place, its loops (outermost first), its packs and its memory."""

    stage: str
    place: Place = ROOT
    loops: tuple[Loop, ...] = ()
    packs: tuple[Pack, ...] = ()
    accumulate_at: int = 0  # how many loops lie outside a reduction's register tile
    memory: MemoryChoices = PLAIN_MEMORY

    def to_json(self) -> dict[str, Any]:
        """Gives the stage as JSON without its defaults, so that a field added later changes no key."""
        place = {
            "kind": self.place.kind.value,
            "stage": self.place.stage,
            "depth": self.place.depth,
        }
        fields = {
            "stage": self.stage,
            "place": {key: value for key, value in place.items() if value},
            "loops": [[loop.axis, loop.step, loop.kind.value] for loop in self.loops],
            "packs": [pack.to_json() for pack in self.packs],
            "accumulate_at": self.accumulate_at,
            **self.memory._asdict(),
        }
        return {key: value for key, value in fields.items() if value}

    @staticmethod
    def from_json(value: object) -> StageSchedule:
        fields = _record(
            "a stage",
            value,
            ["stage"],
            ["place", "loops", "packs", "accumulate_at", *MemoryChoices._fields],
        )
        place = _record(
            "place", fields.get("place", {"kind": "root"}), ["kind"], ["stage", "depth"]
        )
        kind = PlaceKind(choice("place", place["kind"], list(PlaceKind), ScheduleError))
        return StageSchedule(
            _name("a stage", fields["stage"]),
            Place(kind, _name("a place's stage", place.get("stage", "")), _count(place, "depth")),
            tuple(_loop(loop) for loop in _list(fields, "loops", MAX_LOOPS)),
            tuple(sorted(map(Pack.from_json, _list(fields, "packs")))),
            _count(fields, "accumulate_at"),
            MemoryChoices(
                _flag(fields, "rolling"),
                _flag(fields, "pad_rows"),
                _count(fields, "prefetch_bytes"),
                _flag(fields, "stream"),
                _flag(fields, "narrow_panels"),
            ),
        )


class Piece(NamedTuple):
    """A piece is a schedule for the calls whose sizes are all within the limits `up_to`."""

    up_to: UpTo
    schedule: Schedule

    def to_json(self) -> dict[str, Any]:
        return {"up_to": dict(self.up_to), "schedule": self.schedule.to_json()}

    @staticmethod
    def from_json(value: object) -> Piece:
        fields = _record("a piece", value, ["up_to", "schedule"])
        up_to, own = fields["up_to"], fields["schedule"]
        if not (up_to and isinstance(up_to, Mapping)):
            raise ScheduleError(f"a piece's up_to maps sizes to numbers, not {shown(up_to)}")
        if isinstance(own, Mapping) and own.get("pieces"):
            raise ScheduleError("a piece has no pieces of its own; list them all side by side")
        ends = ((_name("a size", name), _count(up_to, name)) for name in up_to)
        return Piece(tuple(sorted(ends)), Schedule.from_json(own))


@dataclass(frozen=True)
class Schedule:
    """The choices for a whole workload: its rewrites, and a `StageSchedule` for each stage after them.

    `rewrites` holds spellings such as `"pad_stages"` or `"winograd_6@s1"`. They are made canonical
    here, and `tensor_ir.rewrites.Rewrite.parse` gives the record for one.

    If the workload has ranges, a call takes the first of the `pieces` that fits its sizes, and this
    schedule's own stages if none does. A workload of plain loops has `loops` and no stages.
    """

    rewrites: tuple[str, ...]
    stages: tuple[StageSchedule, ...]
    threads: int
    version: int = SCHEDULE_VERSION
    pieces: tuple[Piece, ...] = ()
    loops: LoopSchedule | None = None

    def __post_init__(self) -> None:
        # The search makes many schedules, and its spellings are canonical already.
        for rewrite in self.rewrites:
            if not isinstance(rewrite, str) or rewrite not in REWRITES:
                object.__setattr__(self, "rewrites", tuple(map(canonical_spelling, self.rewrites)))
                break

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """The hash is kept, since a search looks each candidate up dozens of times."""
        return hash((self.rewrites, self.stages, self.threads, self.pieces, self.loops))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the hash, which differs between processes."""
        return {name: value for name, value in vars(self).items() if name != "_hash"}

    @cached_property
    def key(self) -> str:
        """The digest under which the schedule is stored."""
        return digest(self.to_json())

    def to_json(self) -> dict[str, Any]:
        return {
            "version": self.version,
            "rewrites": list(self.rewrites),
            "threads": self.threads,
            "stages": [stage.to_json() for stage in self.stages],
            **({"pieces": [piece.to_json() for piece in self.pieces]} if self.pieces else {}),
            **({"loops": self.loops.to_json()} if self.loops else {}),
        }

    @staticmethod
    def from_json(value: object) -> Schedule:
        """Reads what `to_json` gives. Raises ScheduleError if it is malformed or from a later version."""
        fields = _record(
            "a schedule", value, ["version", "stages", "threads"], ["rewrites", "pieces", "loops"]
        )
        if fields["version"] != SCHEDULE_VERSION:
            raise ScheduleError(
                f"the schedule has version {shown(fields['version'])}, and this release reads "
                f"version {SCHEDULE_VERSION}; upgrade Tilewright"
            )
        return Schedule(
            tuple(_name("a rewrite", name) for name in _list(fields, "rewrites", MAX_REWRITES)),
            tuple(StageSchedule.from_json(stage) for stage in _list(fields, "stages")),
            whole_number("threads", fields["threads"], 1, limits.THREADS, ScheduleError),
            pieces=tuple(map(Piece.from_json, _list(fields, "pieces", MAX_PIECES))),
            loops=LoopSchedule.from_json(fields["loops"], _kernel) if "loops" in fields else None,
        )


def _kernel(value: object) -> Schedule:
    if isinstance(value, Mapping) and "loops" in value:
        raise ScheduleError("a product's kernel is the schedule of a tensor program, with no loops")
    return Schedule.from_json(value)


def _loop(value: object) -> Loop:
    parts = listed("a loop", value, ScheduleError)
    if len(parts) != 3:
        raise ScheduleError(f"a loop is [axis, step, kind], not {shown(value)}")
    kind = LoopKind(choice("loop kind", parts[2], list(LoopKind), ScheduleError))
    return Loop(
        _name("an axis", parts[0]), whole_number("a step", parts[1], error=ScheduleError), kind
    )


def _record(
    what: str, value: object, required: list[str], optional: list[str] | None = None
) -> Mapping[str, Any]:
    return record(what, value, required, optional or [], ScheduleError)


def _list(fields: Mapping[str, Any], key: str, most: int | None = None) -> list[Any]:
    items = listed(key, fields.get(key, []), ScheduleError)
    if most is not None and len(items) > most:
        raise ScheduleError(f"the schedule lists {len(items):,} {key}; the limit is {most}")
    return items


def _name(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise ScheduleError(f"{what} is given by its name, not by {shown(value)}")
    return value


def _flag(fields: Mapping[str, Any], key: str) -> bool:
    return flag(key, fields.get(key, False), ScheduleError)


def _count(fields: Mapping[str, Any], key: str) -> int:
    return whole_number(key, fields.get(key, 0), 0, error=ScheduleError)
