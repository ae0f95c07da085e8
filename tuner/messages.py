"""The bodies of requests and responses. Workloads and targets are checked by their own parsers."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from db.jobs import JobState

T = TypeVar("T")

MAX_WORKLOADS = 1000
_MATMUL: dict[str, Any] = {"op": "matmul", "m": 512, "n": 512, "k": 512}
_Workloads = Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_WORKLOADS)]
_Line = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]+$")]
Grade = Literal["exact", "nearest", "predicted"]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Targeted(_Request):
    target: str | dict[str, Any] = Field(
        "cpu",
        description="`cpu` or `cuda` (the server's), a preset, the id of a worker's hardware, or "
        "what `tilewright target --json` prints.",
    )
    threads: int | None = Field(None, description="Defaults to the target's usable cores.")


class JobRequest(_Targeted):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"workloads": [_MATMUL], "seconds": 10}]}
    )

    workloads: _Workloads = Field(description="Each may have a `count`: how often a model runs it.")
    seconds: float | None = Field(None, description="For the whole job; 10 if there is no budget.")
    trials: int | None = Field(None, description="For the whole job.")
    seed: int = 0
    priority: int = Field(0, ge=-1000, le=1000, description="Higher runs first.")


class LookupOptions(_Targeted):
    format: str | None = Field(
        None, description="An export format; it adds `source` to the answer."
    )
    match: Grade = Field("predicted", description="The lowest grade to accept; below it is a 404.")
    tune_on_miss: bool = Field(
        False, description="Also queue a job if there is no fresh exact match."
    )


class LookupRequest(LookupOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"workload": _MATMUL, "target": "cpu"}]}
    )

    workload: dict[str, Any]


class LookupsRequest(LookupOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"workloads": [_MATMUL]}]})

    workloads: _Workloads


class ExportRequest(_Request):
    model_config = ConfigDict(json_schema_extra={"examples": [{"workload": _MATMUL}]})

    workload: dict[str, Any] = Field(description="The export gets its names and order of inputs.")


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause, and the way out.")


Disturbance = Annotated[
    bool, Field(description="The latency was timed on a busy machine, and may be far too high.")
]


class LookupAnswer(BaseModel):
    id: str | None = Field(description="Of the stored result; null unless the match is exact.")
    name: str
    match: Grade
    origin: dict[str, Any] | None = Field(
        description="Unless exact: the model that chose it, and the result it was adapted from."
    )
    stale: bool = Field(description="Tuned with another version of the code generator.")
    checked: bool = Field(description="This very code was compared with the reference.")
    latency_s: float | None = Field(description="Null unless this very code was measured.")
    disturbed: Disturbance = False
    workload_key: str
    target: dict[str, Any]
    schedule: dict[str, Any]
    format: str | None = None
    source: str | None = None
    job_id: str | None = Field(None, description="The job that `tune_on_miss` queued.")


class FailedWorkload(BaseModel):
    name: str
    error: str


class FailedLookup(BaseModel):
    error: str
    status: int = Field(description="What the lookup would have got by itself.")


class LookupAnswers(BaseModel):
    results: list[LookupAnswer | FailedLookup] = Field(
        description="One for each workload, in order."
    )
    job_id: str | None = Field(
        None, description="The one job that `tune_on_miss` queued for all misses."
    )


class JobSummary(BaseModel):
    id: str
    state: JobState
    name: str
    target: dict[str, Any] | str = Field(
        description="Only the kind of hardware, such as `cuda`, until a worker with it is found."
    )
    priority: int
    budget: dict[Literal["seconds", "trials"], float | int | None]
    workloads: int
    trials: int = Field(description="Done so far.")
    spent_s: float
    waiting_for: str | None = Field(description="If it is queued and no worker has the hardware.")
    cancelling: bool
    error: str | None
    created_at: float = Field(description="Seconds since 1970.")
    finished_at: float | None


class JobResult(LookupAnswer):
    breakdown_s: dict[str, float] = Field({}, description="Where this workload's tuning time went.")
    filtered: dict[str, int] = Field(
        {}, description="How many candidates each filter kept out of its search, the most first."
    )


class JobStatus(JobSummary):
    results: list[JobResult | FailedWorkload | None] = Field(
        description="For each workload, in order: the best so far, or null before its first turn."
    )


class SummaryRow(BaseModel):
    name: str
    count: int
    match: Grade | None
    latency_s: float | None
    disturbed: Disturbance = False
    total_s: float | None
    share: float | None
    id: str | None
    error: str | None


class Summary(BaseModel):
    rows: list[SummaryRow] = Field(description="Workloads that compute the same share one.")
    total_s: float = Field(description="Of the measured latencies, each times its count.")
    breakdown_s: dict[str, float] = Field(description="Where the tuning time went, by activity.")


class TrialRecord(BaseModel):
    id: int
    schedule_id: str = Field(description="The result that it competed for.")
    status: str
    latency_s: float | None
    disturbed: Disturbance = False
    predicted_s: float | None = Field(description="By the model, before it was measured.")
    detail: str
    schedule: dict[str, Any]
    created_at: float


class ScheduleSummary(BaseModel):
    id: str
    name: str
    input_shapes: list[list[int]]  # a run-time size is at its capacity
    dims: dict[str, list[int]] = {}
    target: dict[str, Any]
    latency_s: float | None
    disturbed: Disturbance = False
    stale: bool
    measured_at: float


class ScheduleDetail(LookupAnswer):
    workload: dict[str, Any] = Field(description="As it was tuned; canonical if that is unknown.")
    formats: list[str] = Field(description="Those that may suit its kind of hardware.")
    loop_nest: str
    flops: int
    tensor_bytes: int
    scratch_bytes: int
    packed_bytes: int
    buffers: list[dict[str, Any]]
    roofline: dict[str, Any] | None
    estimated: dict[str, Any] = Field(description="From the analytical model; not measured.")


class BatchListing(BaseModel):
    workloads: list[dict[str, Any]] = Field(description="Ready to be a job's `workloads`.")
    skipped: list[dict[str, Any]]
    ignored_columns: list[str]
    covered_flops: float | None = Field(description="Of a model: the share that its workloads do.")


class WorkerStatus(BaseModel):
    name: str
    target: dict[str, Any]
    job_id: str | None


class TargetStatus(BaseModel):
    id: str
    name: str
    workers: int = Field(description="Those present that can tune for it.")
    target: dict[str, Any]


class StudyRequest(_Request):
    model_config = ConfigDict(json_schema_extra={"examples": [{
        "key": "my kernel 4096", "device": "H100", "constraints": ["block * warps <= 512"],
        "configs": {"block": [32, 64, 128], "warps": [2, 4, 8]},
    }]})  # fmt: skip

    key: _Line = Field(description="Names the kernel and its problem.")
    device: _Line
    configs: dict[str, list[Any]] | list[dict[str, Any]]
    constraints: list[str] = Field([], max_length=200)
    seed: int = 0


class StudyResult(_Request):
    config: dict[str, Any]
    latency_s: float | None = Field(description="Null for a failure.")


class StudyStatus(BaseModel):
    id: str
    key: str
    device: str
    trials: int
    best: StudyResult | None


class AskRequest(_Request):
    count: int = Field(1, ge=1, le=256)


class Asked(BaseModel):
    configs: list[dict[str, Any]] = Field(description="Empty once no new one can be found.")


class TellRequest(_Request):
    results: list[StudyResult] = Field(min_length=1, max_length=1000)


class TokenRequest(_Request):
    name: str = Field(examples=["build farm"])
    scope: Literal["read", "tune", "admin"] = "read"


class TokenStatus(BaseModel):
    id: str
    name: str
    scope: str
    created_at: float
    revoked_at: float | None


class NewToken(TokenStatus):
    token: str = Field(description="The secret. Only a repeat of this request shows it again.")


class Page(BaseModel, Generic[T]):
    items: list[T]
    next_cursor: str | None = Field(description="Pass it as `cursor`; null on the last page.")
