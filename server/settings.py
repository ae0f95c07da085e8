"""How a server is set up."""

from dataclasses import dataclass, field

from tuner.jobs.process import RunnerSettings

MAX_BODY_BYTES = 8 * 2**20
MAX_UPLOAD_BYTES = 256 * 2**20  # of a model
MAX_JOB_TRIALS = 1_000_000


@dataclass(frozen=True)
class Settings:
    requires_tokens: bool = False
    allowed_hosts: frozenset[str] = frozenset()  # beside loopback; names that a proxy passes on
    max_seconds: float = 24 * 3600  # of one job
    max_queued: int = 1000  # jobs
    runner: RunnerSettings | None = field(default_factory=RunnerSettings)  # None: it runs no jobs
