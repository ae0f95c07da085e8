"""Compiles the plans of a search routine by routine, and keeps the routines for the plans that follow.

The routines are those of `binary.build`, which puts them all in one module. LLVM's back end looks at
one function at a time, so they run as fast either way.
"""

import functools

from codegen.binary import binary_of
from codegen.llvm.printer import print_module, print_routine
from codegen.lowering.routines import Source, outline
from tensor_ir.plan.nest import Plan
from tilewright_runtime.caching import Memo
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.machine_code import compile_object

_KEPT_ROUTINES = 256  # each takes up to a few hundred kilobytes
_texts = Memo[str](_KEPT_ROUTINES)
_compiled = functools.lru_cache(maxsize=_KEPT_ROUTINES)(compile_object)


def routine_texts(plan: Plan) -> list[str]:
    """Gives an LLVM module for the plan's entry points, and then one for each of its routines."""
    module, sources = outline(plan)
    return [print_module(module, plan.target), *map(_text, sources)]


def build_routines(plan: Plan, texts: list[str]) -> Binary:
    """Compiles a plan's `routine_texts`, each to an object file of its own."""
    return binary_of(plan, *(_compiled(text, plan.target.architecture) for text in texts))


def _text(source: Source) -> str:
    return _texts.get(source.key, lambda: print_routine(source.lowered(), source.plan.target))
