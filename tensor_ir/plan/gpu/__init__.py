"""Planning for GPUs, where each launch is a kernel and local buffers lie in shared memory.

- `planner` is the entry point and checks the device's limits, and `plan` has its result.
- `tile` shares a nest's tile among the threads of a block.
- `packs` plans the copies of operands into shared memory.
- `matrices` has the rules for tensor cores, and `narrowing` finds the dtypes that they may take.
- `handover` passes one product's result to the next in registers.
- `masks` finds the trips that a masked softmax can skip.
- `access` works out the address and the width of each load and store, for lowering and costing.
"""
