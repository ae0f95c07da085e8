"""The settings of a server, and its fixed limits."""

from dataclasses import dataclass, field

from tuner.jobs.process import RunnerSettings

MAX_BODY_BYTES = 8 * 2**20
MAX_UPLOAD_BYTES = 256 * 2**20  # of a model
MAX_HEAD_BYTES = 2**15  # of a request's path, query and headers together
MAX_JOB_TRIALS = 1_000_000
MAX_CPU_S = 120.0  # of one request
MAX_BULK_CPU_S = 1200.0  # of a bulk lookup, which may predict a thousand schedules


@dataclass(frozen=True)
class Settings:
    """What the operator of a server may choose."""

    requires_tokens: bool = False
    allowed_hosts: frozenset[str] = frozenset()  # beside loopback; names that a proxy passes on
    max_seconds: float = 24 * 3600  # of one job
    max_queued: int = 1000  # jobs
    runner: RunnerSettings | None = field(default_factory=RunnerSettings)  # None: it runs no jobs
    starts_ready: bool = False  # whether it starts the children for exact lookups before any comes
