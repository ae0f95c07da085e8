import json

import pytest

from tensor_ir.errors import TargetError
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.task import Task
from tests.building import matmul


def test_a_target_survives_json():
    target = resolve_target("cpu", 1)
    assert (
        resolve_target(target.to_json()) == resolve_target(json.dumps(target.to_json())) == target
    )


def test_hardware_and_threads_are_both_in_the_key():
    choices = [("cpu:avx2", 2), ("cpu:avx2", 8), ("cpu:avx512", 2), ("cpu:neon", 2)]
    assert len({Task.parse(matmul(4, 4, 4), *choice).key for choice in choices}) == 4


@pytest.mark.parametrize(
    ("target", "threads", "cause"),
    [
        ("cpu:avx3", None, "did you mean cpu:avx2"),
        ("gpu", None, "known: cpu, cuda, "),
        ("cpu", 0, "threads must be from 1"),
        ("{", None, "not valid JSON"),
        ({"name": "x"}, None, "the target needs architecture"),
        (PRESETS["cpu:avx2"].to_json() | {"cpu": 'x" "y'}, None, "the target's cpu cannot be"),
        (PRESETS["cpu:avx2"].to_json() | {"features": ["neon"]}, None, "unknown feature 'neon'"),
    ],
)
def test_refusals_name_the_cause(target, threads, cause):
    with pytest.raises(TargetError, match=cause):
        resolve_target(target, threads)
