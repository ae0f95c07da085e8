"""Turns an affine function into code for some arguments: from the cache, the database or the tuner.

The cache holds machine code, so a later process loads neither the database's library nor the compiler.
"""

from __future__ import annotations

import ast
import hashlib
import logging
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import llvmlite
import numpy as np

from tensor_ir.targets.host_cpu import host_target
from tilewright import code_cache
from tilewright.locations import Location, cache_location, database_location, result_state
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.functions import CompiledFunction, FunctionSignature
from tilewright_runtime.tensors import Tensor
from tuner.units import format_seconds

if TYPE_CHECKING:
    from tuner.answer import Answer

logger = logging.getLogger("tilewright")


class Options(NamedTuple):
    """The arguments of `jit`."""

    seconds: float | None = None
    threads: int | None = None
    db: Location | None = None
    boundscheck: bool = True


class Compiled(NamedTuple):
    """A compiled function as plain data. It has either a `binary`, or the name of one of Numba's kernels."""

    signature: FunctionSignature
    source: str
    binary: Binary | None
    numba: str
    reuse: float  # the instances that it runs for each element of its arguments
    report: str
    is_tuned: bool
    task_key: str
    result_state: object  # of the database, when it was compiled

    def callable(self) -> Callable[[Sequence[Any]], Any]:
        """Loads it. The call gives DECLINED for arrays that are not just as they were expected."""
        if self.binary:
            return CompiledFunction(self.signature, self.binary).__call__
        from tilewright.jitting.numba_files import CheckedKernel

        return CheckedKernel(self.signature, self.source, self.numba)


def compiled_for(
    function: ast.FunctionDef,
    tensors: Sequence[Tensor],
    fixed: Mapping[str, int],
    arguments: Sequence[Any],
    options: Options,
) -> Compiled:
    """Compiles a normal form, and tunes it on these arguments if that is asked for and not yet done."""
    target = host_target().with_threads(options.threads)
    versions = code_cache.release_digest(), sys.version, llvmlite.__version__, np.__version__
    identity = (
        ast.unparse(function),
        tensors,
        fixed,
        target.to_json(),
        str(database_location(options.db)),
        versions,
    )
    path = cache_location() / "loops" / hashlib.sha256(repr(identity).encode()).hexdigest()
    kept = code_cache.read(path)
    is_enough = isinstance(kept, Compiled) and (kept.is_tuned or not options.seconds)
    if (
        isinstance(kept, Compiled)
        and is_enough
        and kept.result_state == result_state(options.db, kept.task_key)
    ):
        return kept
    compiled = _compiled(_answer(function, tensors, fixed, arguments, options), options)
    code_cache.write(path, compiled)
    return compiled


def _answer(
    function: ast.FunctionDef,
    tensors: Sequence[Tensor],
    fixed: Mapping[str, int],
    arguments: Sequence[Any],
    options: Options,
) -> Answer:
    from measure.loops.samples import save_samples
    from tensor_ir.loops.program import LoopNest
    from tensor_ir.loops.workload import LoopWorkload
    from tensor_ir.task import Task
    from tilewright.api import tune
    from tilewright.storage import existing_results
    from tuner.kernels import answer_of
    from tuner.lookup import lookup, stored_answer

    nest, name = LoopNest.read(function, tensors, fixed), function.name[:200]
    nest.dependences()
    task = Task(LoopWorkload.of(name, nest), host_target().with_threads(options.threads))
    with existing_results(options.db) as results:
        stored = stored_answer(task, results)
        if not options.seconds or (stored and not stored.is_stale):
            return stored or lookup(task, results)
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        workload = LoopWorkload.of(name, save_samples(nest, arguments, folder))
        return answer_of(tune(workload, options.seconds, threads=options.threads, db=options.db))


def _compiled(answer: Answer, options: Options) -> Compiled:
    from codegen.loops.binary import build
    from tensor_ir.loops.sites import instance_count

    plan: Any = answer.plan
    nest, numba = plan.nest, plan.schedule.loops.numba
    elements = sum(np.prod(tensor.shape) for tensor in nest.arguments)
    if answer.latency_s:
        how = f"tuned and checked against Numba; a call took {format_seconds(answer.latency_s)}"
    else:
        how = f"{answer.match}, and neither measured nor checked"
    return Compiled(
        nest.signature,
        nest.source,
        None if numba else build(plan),
        numba,
        float(sum(map(instance_count, nest.body.statements)) / max(elements, 1)),
        f"{how}\n{answer.loop_nest}",
        answer.checked,
        answer.task.key,
        result_state(options.db, answer.task.key),
    )
