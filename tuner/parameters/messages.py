"""The bodies of the requests and responses about studies."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from tuner.messages import Line, StrictRequest


class StudyRequest(StrictRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{
        "key": "my kernel 4096", "device": "H100", "constraints": ["block * warps <= 512"],
        "configs": {"block": [32, 64, 128], "warps": [2, 4, 8]},
    }]})  # fmt: skip

    key: Line = Field(description="Names the kernel and its problem.")
    device: Line
    configs: dict[str, list[Any]] | list[dict[str, Any]]
    constraints: list[str] = Field([], max_length=200)
    seed: int = 0


class StudyResult(StrictRequest):
    config: dict[str, Any]
    latency_s: float | None = Field(description="Null for a failure.")


class StudyStatus(BaseModel):
    id: str
    key: str
    device: str
    trials: int
    best: StudyResult | None


class AskRequest(StrictRequest):
    count: int = Field(1, ge=1, le=256)
    hold_s: float = Field(
        3600, gt=0, le=30 * 86400, description="Unless they are told by then, others may get them."
    )


class Asked(BaseModel):
    configs: list[dict[str, Any]] = Field(description="Empty once no new one can be found.")


class ToldResult(StudyResult):
    detail: str = Field("", max_length=2000, description="Why it failed.")


class TellRequest(StrictRequest):
    results: list[ToldResult] = Field(min_length=1, max_length=1000)


class ReleaseRequest(StrictRequest):
    configs: list[dict[str, Any]] = Field(min_length=1, max_length=1000)


class StudyOverview(BaseModel):
    key: str
    device: str
    trials: int
    failures: int
    best_s: float | None
    last_at: float


class StudyReport(BaseModel):
    key: str
    device: str
    trials: int
    failures: int
    awaited: int = Field(description="Configurations that callers have asked for and not yet told.")
    records: list[list[float]] = Field(description="The number and latency of each new best.")
    sample: list[list[float]] = Field(description="The same of up to 1,000 trials.")
    fastest: list[dict[str, Any]]
    failed: list[dict[str, Any]] = Field(description="The latest first.")
    fitted: int = Field(description="How many evenly spread trials the `parameters` come from.")
    parameters: list[dict[str, Any]] = Field(description="Each one's importance and effects.")
