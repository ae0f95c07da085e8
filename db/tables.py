"""The tables as they are today. Any change here needs a migration and a new `REVISION`."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
    false,
)

REVISION = "0007"
VERSION_TABLE = "tilewright_version"

metadata = MetaData()
_Key = String(32)

# Times are seconds since 1970. A workload's definition is its canonical program.
workloads = Table(
    "workloads",
    metadata,
    Column("key", _Key, primary_key=True),
    Column("family_key", _Key, nullable=False),
    Column("name", Text, nullable=False),
    Column("definition", JSON, nullable=False),
    Column("size", Double),  # narrows a large family down before its nearest are sought
    Column("range_key", _Key),  # only if some size is a range
    Index("ix_workloads_family", "family_key", "size"),
    Index("ix_workloads_range", "range_key"),
)

targets = Table(
    "targets",
    metadata,
    Column("key", _Key, primary_key=True),
    Column("description", JSON, nullable=False),
)

rooflines = Table(
    "rooflines",
    metadata,
    Column("target_key", ForeignKey("targets.key"), primary_key=True),
    Column("threads", Integer, primary_key=True),
    Column("float32_flops", Double, nullable=False),
    Column("memory_bytes_per_s", Double, nullable=False),
    Column("calibration", JSON(none_as_null=True)),
)

# A task is one workload on one target with one thread count.
tasks = Table(
    "tasks",
    metadata,
    Column("key", _Key, primary_key=True),
    Column("workload_key", ForeignKey("workloads.key"), nullable=False, index=True),
    Column("target_key", ForeignKey("targets.key"), nullable=False),
    Column("threads", Integer, nullable=False),
    # The workload with the user's names, as JSON text to keep their order.
    Column("tuned_as", Text),
)

# Each workload that a task was asked for as. `names.Alias` describes the columns.
aliases = Table(
    "aliases",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("task_key", ForeignKey("tasks.key"), nullable=False),
    Column("key", _Key, nullable=False),
    Column("name", Text, nullable=False),
    Column("from_op", Text, nullable=False),
    Column("workload", Text),
    UniqueConstraint("task_key", "key", name="uq_aliases_key"),
)

# All that a search reads, copied into one narrow table, since a search has to scan it whole.
search_index = Table(
    "search_index",
    metadata,
    Column("task_key", ForeignKey("tasks.key"), primary_key=True),
    Column("target_key", _Key, nullable=False),
    Column("measured_at", Double),  # of its result, if it has one
    Column("names", Text, nullable=False),  # `search_text` writes these two
    Column("details", Text, nullable=False),
)

trials = Table(
    "trials",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("task_key", ForeignKey("tasks.key"), nullable=False),
    Column("generator_version", Integer, nullable=False),
    Column("schedule_key", _Key, nullable=False),
    Column("schedule", JSON, nullable=False),
    Column("status", String(16), nullable=False),
    Column("latency_s", Double),
    Column("code_key", _Key, nullable=False),
    Column("detail", Text, nullable=False),
    Column("job_id", ForeignKey("jobs.id")),
    Column("created_at", Double, nullable=False),
    Column("features", LargeBinary),  # kept only to save working them out for each training
    Column("feature_layout", Integer),
    Column("predicted_s", Double),  # by the search's model, before it was measured
    Column("is_disturbed", Boolean, nullable=False, server_default=false()),
    Index("ix_trials_job", "job_id", "id"),
    UniqueConstraint("task_key", "generator_version", "schedule_key", name="uq_trials_schedule"),
)

best_schedules = Table(
    "best_schedules",
    metadata,
    Column("task_key", ForeignKey("tasks.key"), primary_key=True),
    Column("generator_version", Integer, nullable=False),
    Column("schedule", JSON, nullable=False),
    Column("latency_s", Double, nullable=False),
    Column("measured_at", Double, nullable=False),
    Column("is_disturbed", Boolean, nullable=False, server_default=false()),
    Index("ix_best_schedules_latest", "measured_at", "task_key"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("state", String(16), nullable=False),
    Column("target", JSON, nullable=False),  # a description, or "cuda" until a GPU is found
    Column("seconds", Double),
    Column("trials", Integer),
    Column("seed", Integer, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("epoch", Integer, nullable=False),  # how often it has been claimed
    Column("lease_until", Double),
    Column("error", Text),
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("request_key", _Key, index=True),  # the same for identical requests
    # How many runners have died on it since it last stored a trial.
    Column("deaths", Integer, nullable=False, server_default="0"),
    Column("spent_s", Double, nullable=False, server_default="0"),
    Column("is_cancelling", Boolean, nullable=False, server_default=false()),
    Column("name", Text),  # if the submitter gave one
    Index("ix_jobs_queue", "state", "priority", "created_at"),
    Index("ix_jobs_latest", "created_at", "id"),
)

job_workloads = Table(
    "job_workloads",
    metadata,
    Column("job_id", ForeignKey("jobs.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("workload", Text, nullable=False),  # JSON text, which keeps the order of the inputs
    Column("result", JSON(none_as_null=True)),
    Column("count", Integer, nullable=False, server_default="1"),
    Column("aliases", Text),  # JSON text from `Entry.aliases_json`
)

job_events = Table(
    "job_events",
    metadata,
    Column("job_id", ForeignKey("jobs.id"), primary_key=True),
    Column("number", Integer, primary_key=True),  # from 1
    Column("kind", String(16), nullable=False),
    Column("data", JSON, nullable=False),
    # Whether it is a report of progress whose workload's best is as before. Charts pass over those.
    Column("is_repeat", Boolean, nullable=False, server_default=false()),
)

# Each Idempotency-Key that came with a request, as a digest with its sender.
job_receipts = Table(
    "job_receipts",
    metadata,
    Column("key", _Key, primary_key=True),
    Column("request_key", _Key, nullable=False),
    Column("job_id", ForeignKey("jobs.id"), nullable=False, index=True),
)

# What runners have seen lately: their own machine's devices, or their cluster's.
workers = Table(
    "workers",
    metadata,
    Column("name", String(255), primary_key=True),
    Column("target", JSON, nullable=False),
    Column("job_id", _Key),
    Column("expires_at", Double, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("sha256", String(64), nullable=False),  # of the secret, which is not stored
    Column("name", Text, nullable=False),
    Column("scope", String(16), nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)

# "changes" counts what may alter a lookup's answer. "frozen" marks a bundle. "token salt" is random.
properties = Table(
    "properties",
    metadata,
    Column("name", String(32), primary_key=True),
    Column("value", BigInteger, nullable=False),
)

# For each kind of hardware, the trees that correct the shipped model. The last two are trial ids.
models = Table(
    "models",
    metadata,
    Column("kind", String(16), primary_key=True),
    Column("description", JSON(none_as_null=True)),
    Column("ubjson", LargeBinary),
    Column("trained_to", Integer, nullable=False),
    Column("tried_to", Integer, nullable=False),
)

# The spaces that were defined over REST. Their trials go by key and device, like any other study's.
studies = Table(
    "studies",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("definition", Text, nullable=False),  # JSON text, which keeps the parameters' order
)

study_trials = Table(
    "study_trials",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("study", Text, nullable=False),
    Column("device", Text, nullable=False),
    Column("config_key", _Key, nullable=False),
    Column("config", JSON, nullable=False),
    Column("latency_s", Double),
    Column("created_at", Double, nullable=False),
    Column("detail", Text, nullable=False, server_default=""),  # why it failed
    UniqueConstraint("study", "device", "config_key", name="uq_study_trials_config"),
    # A report reads these of every trial, and the rest of only a few.
    Index("ix_study_trials_figures", "study", "device", "id", "latency_s", "created_at"),
)

# The configurations that some caller has been given, and has not yet told the result of.
study_asks = Table(
    "study_asks",
    metadata,
    Column("study", Text, primary_key=True),
    Column("device", Text, primary_key=True),
    Column("config_key", _Key, primary_key=True),
    Column("config", JSON, nullable=False),
    Column("expires_at", Double, nullable=False),  # from then on, another caller may be given it
)
