"""Limits on a workload. They lie well above real use and keep hostile input cheap to refuse."""

from tilewright_runtime.tensors import MAX_RANK

PROGRAM_CHARACTERS = 65_536
NESTING = 128  # of expressions inside one another
STAGES = 256  # reductions count too, since each becomes a stage
RECURRENT_TERMS = 1024  # of a reduction that reads its own stage; each is written out
# Numbers, reads, functions and index terms, once all is written out. Each takes at least one
# character, so only a program that expands can reach this.
OPERATIONS = 100_000
REPEATED_OPERATIONS = 4096  # those that `a < x < b` writes twice, in the whole program
INDEX_TERMS = 256  # axes, `//` and `%` in one index
INDEX_NESTING = 32  # of `//` and `%` inside one another
LISTED_INDEX_VALUES = 2**27  # computed to prove that reads stay inside their tensors
INPUTS = 64
RANK = MAX_RANK  # of a tensor
AXES = 24  # in scope at one place: a stage's own and those of the reductions around it
TENSOR_BYTES = 2**40
POINTS = 2**50  # evaluations of one expression
INDEX_MAGNITUDE = 2**48  # keeps all index arithmetic inside 64 bits
SIZE_CHARACTERS = 1000  # of one formula of the dims
CONDITIONS = 256  # on the dims
EXPECTED_VALUES = 10_000  # of one dim
NAME_CHARACTERS = 200
OP_LINE_CHARACTERS = 500  # of an op with its parameters, as people see it
ALIASES = 1000  # the names that are kept for one result
THREADS = 1024  # of a target or a schedule

# Plain loops.
LOOP_DEPTH = 8  # of loops inside one another
SCHEDULED_DEPTH = 32  # the same in a schedule, where each level of tiles counts
LOOP_STATEMENTS = 256  # once each case of a statement stands alone
READING_STEPS = 20_000  # statements that the reader visits, since it visits some for each case
ANALYSIS_OPERATIONS = 20_000_000  # of isl, for one step of analysis; a few seconds
ANALYSIS_SECONDS = 10  # of the processor, for the same
STATEMENT_QUOTIENTS = 6  # distinct `//` and `%` of counters in its bounds and indices
TUNED_INSTANCES = 10**12  # executions of statements in one call
