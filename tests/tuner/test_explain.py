import json
import shlex
import subprocess

import pytest

from tensor_ir.rewrites.table import DEFINITIONS
from tensor_ir.task import Task
from tensor_ir.trial import Roofline
from tests.building import matmul, schedule, stage
from tuner.answer import Answer
from tuner.explain import explanation, rewrites
from tuner.lookup import lookup


def test_every_rewrite_has_its_words():
    for name, definition in DEFINITIONS.items():
        spelling = "_".join([name, *(str(own.values[0]) for own in definition.parameters)])
        assert rewrites.described(spelling).count(". ") >= 1


def test_the_words_give_the_threads_that_are_really_used():
    task = Task.parse(matmul(64, 32, 512), "cpu:avx2")
    loops = stage("s0", "a0:32p r0:128 a0:4 a1:16 | r0:1 a0:1u a1:8u a1:1v")
    answer = Answer(task, schedule(task.workload, loops, threads=4), "exact", 1e-4)
    explained = json.loads(json.dumps(explanation(answer, Roofline(1e11, 1e10))))
    assert explained["threads_used"] == 2
    assert explained["choices"]["threads"] == ["C: 2 of the target's 4 thread(s)."]
    assert explained["choices"]["loop order"] == [
        "C, from the outside in: i across threads; k, i, j, k in turn; i, j unrolled; j in vector lanes."
    ]
    assert (
        "cache blocks of k=128; has an innermost tile of i=4, j=16"
        in explained["choices"]["tiles"][0]
    )
    assert explained["figures"]["latency"] == "100 us, 21.0 GFLOP/s, 21% of peak"
    assert "vector" in explained["key"] and "pack" not in explained["key"]


LOOPS = "def total(a, s):\n    t = 0.0\n    for i in range(len(a)):\n        t += a[i] * s\n    return t"


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        {"op": "dense", "m": "1..8", "n": 16, "k": 16, "dtype": "float16"},
        {"loops": LOOPS, "inputs": {"a": [100], "s": []}},
    ],
    ids=["range", "loops"],
)
def test_the_example_in_c_builds_and_runs(work, tmp_path):
    answer = lookup(Task.parse(work), None)
    calling = explanation(answer, None)["calling"]
    (tmp_path / calling["files"]["c"]).write_text(answer.export("c"))
    (tmp_path / "main.c").write_text(calling["c"]["source"])
    subprocess.run([*shlex.split(calling["c"]["command"]), "-Werror"], cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "main").returncode == 0
