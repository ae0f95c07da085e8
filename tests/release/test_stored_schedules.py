"""A release's workloads keep their keys, and its schedules keep their meaning."""

import pytest

import tilewright as tw
from codegen.binary import build
from codegen.cuda.compiler import build_gpu
from measure.cases import draw_cases
from measure.testbench import Testbench
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.task import Task
from tests.building import require_module
from tests.gpu.emulation import check_emulated
from tests.release.releases import RELEASES
from tests.release.retargeting import for_this_machine

# Ops whose released program gave wrong results. That program keeps its key and its schedules.
CORRECTED_OPS = {"conv_transpose2d"}


def task_of(record):
    is_corrected = record["workload"].get("op") in CORRECTED_OPS
    return Task.parse(record["as_program" if is_corrected else "workload"], record["target"])


def plans_of(record):
    task = task_of(record)
    return [task.plan(tw.Schedule.from_json(stored)) for stored in record["schedules"].values()]


def all_records(release):
    """The winners in its database, and then the tasks that are kept only for their schedules."""
    return release.contents["winners"] + release.schedules["tasks"]


def records_for(kind):
    return [
        pytest.param(record, id=f"{release}-{number}-{record['workload'].get('op', 'program')}")
        for release in RELEASES
        for number, record in enumerate(all_records(release))
        if record["target"]["kind"] == kind
    ]


def test_keys_and_the_order_of_tensors_are_unchanged(release):
    for record in all_records(release):
        task = task_of(record)
        workload = task.workload
        keys = {"workload": workload.key, "family": workload.family_key, "task": task.key}
        tensors = [[t.name, list(t.shape), t.dtype] for t in workload.inputs + workload.outputs]
        assert (keys, tensors) == (record["keys"], record["tensors"]), record["workload"]
        for key, stored in record["schedules"].items():
            schedule = tw.Schedule.from_json(stored)
            assert (schedule.key, schedule.to_json()) == (key, stored)


def test_presets_name_the_same_hardware(release):
    released = release.schedules["preset_keys"]
    assert {name: resolve_target(name).key for name in released} == released


@pytest.mark.parametrize("record", records_for("cpu") + records_for("cuda"))
def test_a_stored_schedule_is_still_legal(record):
    assert plans_of(record)


@pytest.mark.slow
@pytest.mark.parametrize("record", records_for("cpu"))
def test_a_stored_cpu_schedule_gives_right_values(record):
    bench = Testbench(task_of(record).workload.program)
    for plan in plans_of(record):
        call, _ = bench.check(build(for_this_machine(plan)))
        assert call() is True


@pytest.mark.slow
@pytest.mark.parametrize("record", records_for("cuda"))
def test_a_stored_gpu_schedule_compiles_and_is_right_in_the_emulator(record):
    require_module("cuda")
    cases = draw_cases(task_of(record).workload.program, 0)
    for plan in plans_of(record):
        assert build_gpu(plan).code
        check_emulated(plan, cases)
