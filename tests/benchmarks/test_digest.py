"""The digest is only a safety net if it covers everything, and moves when anything does."""

from dataclasses import replace

from benchmarks.digest import digests, read_cases, search_parts, stored_parts
from tensor_ir.ops import OPS
from tensor_ir.rewrites import REWRITES
from tensor_ir.schedule import LoopKind, PlaceKind


def test_the_cases_use_every_op_rewrite_loop_and_place():
    cases = list(read_cases())
    schedules = [schedule for case in cases for schedule in case.schedules]
    stages = [stage for schedule in schedules for stage in schedule.stages]
    assert {case.task.workload.name for case in cases} >= set(OPS)
    assert {name for schedule in schedules for name in schedule.rewrites} == set(REWRITES)
    assert {loop.kind for stage in stages for loop in stage.loops} == set(LoopKind)
    assert {stage.place.kind for stage in stages} == set(PlaceKind)


def test_another_schedule_moves_every_digest_and_the_same_one_moves_none():
    for case in list(read_cases())[:2]:  # a CPU and a GPU
        first, last = (case._replace(schedules=[case.schedules[n]]) for n in (0, -1))
        before, after = digests(stored_parts(first)), digests(stored_parts(last))
        assert before.keys() == {"keys", "code", "features", "loop nests", "exports"}
        assert not set(before.items()) & set(after.items())
        assert digests(stored_parts(first)) == before


def test_the_digest_of_draws_depends_only_on_the_task():
    case = next(read_cases())
    narrower = case._replace(task=replace(case.task, target=case.task.target.with_threads(1)))
    assert digests(search_parts(case)) == digests(search_parts(case))
    assert digests(search_parts(case)) != digests(search_parts(narrower))
