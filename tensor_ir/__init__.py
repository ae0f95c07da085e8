"""What a kernel computes, how it is scheduled, and the plan that follows from the two.

    workload --> program --> graph --rewrites--> graph --schedule, target--> plan

- The language: `workload` reads a user's description, and `language` parses its text into a
  `program`, made of `expression` and `index`. `canonical` names its parts and gives its key.
- `ops` defines the named operators, and `dtypes` the rules for the types of values. `gathers` has
  those for reads at indices that come from data.
- `targets` describes CPUs and GPUs.
- `graph` is a program with each reduction as a `flat_stage` of its own, which `hoisting` makes.
  `dependence` describes its recurrences, and `instructions` the dot products that it may use.
  `rewrites` turn one graph into another, and mark `constants` for the code generator.
- `schedule` records every choice of loops, places and packs.
- `plan` works out a schedule's nests and buffers, or refuses it.
- `errors` has Tilewright's errors, `fields` the checks of a user's JSON, and `limits` the limits on
  a workload. `rounding` divides and rounds up.
- `task`, `trial`, `entries` and `disturbance` are the records that higher packages exchange.

Of this project's packages it may import only `tilewright_runtime`.
"""
