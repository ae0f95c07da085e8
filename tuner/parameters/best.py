"""The result of a study."""

from typing import Any, NamedTuple


class BestConfig(NamedTuple):
    config: dict[str, Any]
    latency_s: float
