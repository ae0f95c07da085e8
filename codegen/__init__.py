"""Code generation: it turns a plan into machine code, or into source for another compiler.

    plan --lowering--> loop IR --llvm--> machine code for a CPU
                               --c-----> C source
    plan --cuda------> loop IR --cuda--> machine code for a GPU

- `ir` defines the loop IR, `builder` makes it, and `pseudocode` prints it for people. Start with `ir`.
- `lowering` turns a CPU plan into loop IR, which `llvm` and `c` print. `binary` compiles a CPU plan,
  and `incremental` the many related plans of a search.
- `loops` does the same for the plan of a loop nest.
- `cuda` lowers, prints and compiles a GPU plan.
- `exports` writes a plan in each of the formats that a user can ask for.

This package may import `search_space`, `model_graph`, `tensor_ir` and `tilewright_runtime`.
"""

# Raise this when generated code changes enough that stored timings no longer describe it.
GENERATOR_VERSION = 1
