"""Stores tasks, trials, winners, jobs and cost models, in an SQLite file or in PostgreSQL.

The foundation:

- `connection` opens a database and owns its transactions. `engines` has what differs between SQLite
  and PostgreSQL.
- `tables` is the schema, and `migrations` brings an older database up to it.
- `damage` reads past damaged rows, `readers` turns rows into checked values, and `rows` stores and
  reads what identifies a task.

The stores, each with one subject:

- `results` has the trials and winners that tuning uses, and `catalog` serves them to the service.
- `names` has every name that a result was asked for under, and `search_text` what a search reads.
- `jobs` is the queue as submitters see it, and `claims` as runners do. `workers` lists the hardware
  that runners can reach, and `job_charts` sums up a job's progress.
- `learning` has the cost model's training data and trees, `studies` the trials of callers' own
  parameter spaces, and `tokens` the access tokens.

Maintenance: `soundness` checks a whole database, `copying` makes backups and bundles, `transfer`
exports and merges, and `pruning` frees space.

This package may import `codegen`, `search_space`, `model_graph`, `tensor_ir` and
`tilewright_runtime`. It may not import `cost_model` or `measure`, or anything above them.
"""
