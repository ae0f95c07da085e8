"""The result of a study."""

from typing import Any, NamedTuple


class BestConfig(NamedTuple):
    """The fastest configuration that a study has measured, with its latency."""

    config: dict[str, Any]
    latency_s: float
