"""A compiled CPU kernel as plain data. It imports no NumPy, so that compiling children start sooner."""

from dataclasses import dataclass, field

BIND_SYMBOL, RUN_SYMBOL = "tw_bind", "tw_run"


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, as plain data that can pass between processes."""

    code: bytes  # an object file with the bind and run entry points
    packed_bytes: int
    scratch_bytes: int
    bind_inputs: frozenset[str]  # the inputs that the bind entry point reads
    # Where in the scratch a kernel that takes indices from data keeps an int32. Each run clears it,
    # and sets it if an index was out of range.
    fault_offset: int | None = None
    # More object files, with what `code` calls. Only a search's candidates are compiled that way.
    routines: tuple[bytes, ...] = field(default=(), kw_only=True)
