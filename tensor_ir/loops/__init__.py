"""Plain Python loops as a program, in the polyhedral model.

    text --source--> normal form --reader--> statements --dependences--> pairs of instances
    a schedule's `tree` --planner--> `plan`, which `codegen.loops` lowers

- Reading: `source` checks the syntax. `reader` walks it with `scope`, `expressions`, `assignments` and
  `functions`, and `temporaries` tidies the result. `statements`, `values` and `affine` are what it makes.
- `program` and `workload` hold a nest with its shapes.
- Planning: `structure` and `legality` check a tree. `scanning` finds loop bounds, `storage` shrinks
  temporaries, `partials` splits a parallel sum, and `products` and `kernel_calls` hand tiles to the tensor
  generator. `planned` lists what they make, and `printer` shows it.
- `polyhedra` is the only module that imports isl. `tree` and `affine` do without it.
"""
