"""Planning: from a graph and a schedule to nests and buffers, in plain integers and before any IR.

All legality is decided here. Lowering and the cost model only read the result.

- `nest` has the values that a plan is made of, and is the place to start reading.
- `planner` is the entry point for a CPU, and `gpu` has that for a GPU. Both build on `assembly`,
  which runs the steps below.
- `fusion` decides which stages share a nest, and `formula` turns each nest's body into steps.
- `loops` checks a stage's loops and counts their trips.
- `placement` puts a producer inside its consumer's nest, on the part that `bounds` finds it needs.
- `packs` plans the copies of operands into panels.
- `masked_blocks` ends loops where a mask hides the rest, and `triangles` at a diagonal.
- `in_place` proves an update safe.
- `pieces` joins the plans that serve the parts of a range.
- `memory` gives each buffer its offset.
- `printer` shows graphs and plans as text.

A nest that no other nest encloses is a launch. Launches that depend only on constants run once, in
bind, and the others run on each call.
"""
