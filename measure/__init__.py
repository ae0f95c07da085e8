"""Turns schedules into trials: compiles, checks and times them, in child processes that may crash.

- `measuring` is the interface that a tuning run uses. `measurer` implements it on this machine,
  `gpu` on its GPU, and `fleet` on other machines.
- `child` is a replaceable child process. `builders` is a pool of them that run the `building`
  service, and one more runs the `running` service.
- `testbench` checks a candidate on the `cases`, whose expected outputs come from `reference`.
  `indices` finds the inputs that must hold valid indices there.
- `timing` times calls, `timing_batches` times many candidates on one scale, and `contention` tells
  whether other work disturbed that. `lock` keeps two jobs from timing at once.
- `roofline` calibrates the machine with the kernels of `probes`, and `cold` times with weights in memory.
- `numpy_form` runs a program in NumPy for comparison.
- `breakdown` accounts for a run's wall time, and `addresses` recognises loopback addresses.

This package may import `codegen`, `search_space`, `model_graph`, `tensor_ir` and
`tilewright_runtime`. It may not import `cost_model` or `db`, or anything above them.
"""
