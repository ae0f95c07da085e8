"""Reads, schedules and runs loop nests in this process, with no tuning."""

import inspect
import math
from dataclasses import replace

import numba
import numpy as np
import pytest

from codegen.loops.binary import build
from search_space.loops import growth, tiling
from search_space.loops.space import LoopSpace
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.workload import Workload
from tilewright_runtime.cpu.functions import DECLINED, CompiledFunction
from tuner.spaces import space_for

TARGET = replace(host_target(), threads=2)


def description_of(function, arguments):
    source = function if isinstance(function, str) else inspect.getsource(function)
    names = inspect.signature(as_python(function)).parameters
    inputs = (
        {"shape": list(x.shape), "dtype": x.dtype.name} if isinstance(x, np.ndarray) else x
        for x in arguments
    )
    return {"loops": source, "inputs": dict(zip(names, inputs, strict=True))}


def nest_of(function, arguments):
    return Workload.parse(description_of(function, arguments)).program


def as_python(function):
    if not isinstance(function, str):
        return function
    exec(function, {"np": np, "math": math, "prange": numba.prange}, defined := {})
    return defined["f"]


def space_of(nest, is_exact=False):
    def first_seed(program):
        return space_for(program, replace(TARGET, threads=1)).seeds()[0]

    return LoopSpace(nest, TARGET, first_seed, is_exact)


def outcome(call, arguments):
    """Gives what a call leaves in copies of its arrays, and then what it returns."""
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
    returned = call(*copies)
    assert returned is not DECLINED
    results = returned if isinstance(returned, tuple) else [] if returned is None else [returned]
    return [x for x in copies if isinstance(x, np.ndarray)] + list(results)


def compiled(plan):
    function = CompiledFunction(plan.nest.signature, build(plan))
    return lambda *arguments: function(arguments)


def assert_same(got, expected, rtol=1e-10, context=""):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol, err_msg=context)


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes the space tile and share out even nests that plain Python can run."""
    monkeypatch.setattr(tiling, "_LEAST_FORKED_INSTANCES", 1)
    monkeypatch.setattr(tiling, "_PRODUCT_SIDES", (14, 13, 12))
    monkeypatch.setattr(tiling, "_WAVEFRONT_PRODUCT_SIDE", 12)
    monkeypatch.setattr(tiling, "_OUTER_SIDE", 3)
    monkeypatch.setattr(tiling, "_INNERMOST_SIDE", {2: 5, 3: 9})
    monkeypatch.setattr(growth, "_LEAST_PRODUCT_SIDE", 3)
