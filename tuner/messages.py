"""The bodies of requests and responses. Workloads and targets are checked by their own parsers."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from db.jobs import JobState

T = TypeVar("T")

MAX_WORKLOADS = 1000
_MATMUL: dict[str, Any] = {"op": "matmul", "m": 512, "n": 512, "k": 512}
_Workloads = Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_WORKLOADS)]
Line = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]+$")]
Grade = Literal["exact", "nearest", "predicted"]


class StrictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Targeted(StrictRequest):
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
    name: Line | None = Field(None, description="Defaults to that of the first workload.")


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


class ExplainRequest(_Targeted):
    model_config = ConfigDict(json_schema_extra={"examples": [{"workload": _MATMUL}]})

    workload: dict[str, Any]
    parameters: list[str] = Field(
        [], max_length=100, description="More of its fields as a person types them, like `pad=1,2`."
    )


class OpParameter(BaseModel):
    name: str
    required: bool
    default: Any


class OpStatus(BaseModel):
    name: str
    summary: str
    parameters: list[OpParameter]


class ExportRequest(StrictRequest):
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
    positions: list[int] = Field(description="Of its workloads in the job.")
    names: list[str] = Field(description="Of those workloads, and of all that were merged in.")
    alias: str = Field(description="Gives the stored result the names that this job asked with.")


class Summary(BaseModel):
    rows: list[SummaryRow] = Field(description="Workloads that compute the same share one.")
    total_s: float = Field(description="Of the measured latencies, each times its count.")
    partial: bool = Field(description="Some row has no latency, and so is missing from the total.")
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


class TrialSample(BaseModel):
    trials: int
    sampled: int
    pairs: list[list[float]] = Field(description="The predicted and the measured seconds of each.")


class JobCharts(TrialSample):
    curves: dict[str, list[list[float]]] = Field(
        description="By a workload's position: the seconds spent, and the search's best from then on."
    )
    last_event: int = Field(description="Pass it as `after` to get only what is new of the curves.")


class ScheduleSummary(BaseModel):
    id: str
    name: str
    names: list[str] = Field(description="All that it was tuned or submitted under.")
    from_op: str | None = Field(description="The op with its parameters, if one is known.")
    input_shapes: list[list[int]]  # a run-time size is at its capacity
    dims: dict[str, list[int]] = {}
    target: dict[str, Any]
    latency_s: float | None
    disturbed: Disturbance = False
    stale: bool
    measured_at: float


class Explanation(LookupAnswer):
    workload: dict[str, Any] = Field(description="As it was tuned; canonical if that is unknown.")
    from_op: str | None
    alias: str = Field(description="The key of this workload's names.")
    formats: list[str] = Field(description="Those that may suit its kind of hardware.")
    loop_nest: str
    key: dict[str, str] = Field(description="The meaning of each notation in the loop nest.")
    choices: dict[str, list[str]] = Field(description="What the schedule does, in words.")
    figures: dict[str, str] = Field(description="Its origin, its speed and its limits, in words.")
    calling: dict[str, Any] = Field(description="How to call it, and the names of its exports.")
    flops: int = Field(description="Those that the kernel does, after its rewrites.")
    written_flops: int | None = Field(description="Those of the program as it is written.")
    threads_used: int
    tensor_bytes: int
    scratch_bytes: int
    packed_bytes: int
    buffers: list[dict[str, Any]]
    roofline: dict[str, Any] | None
    estimated: dict[str, Any] = Field(description="From the analytical model; not measured.")


class AliasStatus(BaseModel):
    alias: str
    name: str
    from_op: str | None
    inputs: list[str] | None = Field(description="In their order; null if they were not kept.")


class ScheduleDetail(Explanation):
    aliases: list[AliasStatus] = Field(description="Each way in which it was tuned or submitted.")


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


class TokenRequest(StrictRequest):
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
