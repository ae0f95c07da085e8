"""Tests that the usable cores stay the same when OpenMP binds threads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright_runtime.cpu.openmp import find_openmp

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it needs cores to lose"
)

PROGRAM = """if True:
    import ctypes, json, os, sys
    from measure.child import Child
    from tilewright_runtime.affinity import allowed_cpus
    library, order = sys.argv[1:]
    if order == "ours first":
        allowed_cpus()
    ctypes.CDLL(library).omp_get_num_places()
    child = Child("tests.tilewright_runtime.openmp_service:OpenMPService", {})
    in_child = child.request("affinity_after_loading", library, timeout_s=60)
    print(json.dumps([sorted(allowed_cpus()), in_child, len(os.sched_getaffinity(0))]))
"""


@pytest.mark.parametrize(
    ("variable", "order"),
    [
        ("OMP_PROC_BIND", "ours first"),
        ("OMP_PROC_BIND", "theirs first"),
        ("GOMP_CPU_AFFINITY", "theirs first"),
    ],
)
def test_binding_changes_neither_the_target_nor_the_childrens_cores(variable, order):
    given = sorted(os.sched_getaffinity(0))
    setting = {variable: "true" if variable == "OMP_PROC_BIND" else str(given[-1])}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, find_openmp().name, order],
        env=os.environ | setting,
        cwd=Path(__file__).parents[2],
    )
    allowed, in_child, bound_to = json.loads(printed)
    assert allowed == in_child == given and bound_to < len(given)
