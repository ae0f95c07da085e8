"""Finds fast schedules: by a search that measures candidates, or by a lookup that measures nothing.

One tuning run, from the outside in:

- `tuning` sets a run up, and `driver` is its loop: choose a batch, measure it, store it.
- `search` chooses the candidates, and `history` keeps the trials and tells the search of them.
- `pacing` decides how the run spends its `budget`, and `headroom` if it may end early.
- `turns` waits for the machine.
- `conclusion` races the finalists and stores the winner, and `finals` judges those races.
- `outcome` is what a run reports, and `shortfall` explains a run that got no result.
- `collector` keeps the cycle collector out of the search.
- `signals` lets a run store its best before SIGTERM or SIGHUP ends the process.

Many workloads: `batch` runs their drivers in the slices that `sharing` hands out, `summary` makes
the final table, `batch_files` reads lists of workloads, and `jobs` runs the service's queue.

`models` compiles a whole model into one program.

Without measuring: `lookup` gives an `answer` from stored results, `nearest` and `exemplars`.
`kernels` makes an answer callable, `explain` describes it, and `exporting` writes it out.

The rest: `backends` has what differs between kinds of hardware, `spaces` gives a target its space and
features, `local_site` offers this machine to jobs, `training` builds the cost model,
`parameters` tunes a caller's own space and `programs` a caller's own program, `onnx_check` checks a
model's workloads, `messages` has the bodies of the REST API, `units` writes quantities for people,
and `spreadsheets` writes CSV.

This package may import `cost_model`, `measure`, `db`, `codegen`, `search_space`, `model_graph`,
`tensor_ir` and `tilewright_runtime`. It may not import `server` or `tilewright`.
"""
