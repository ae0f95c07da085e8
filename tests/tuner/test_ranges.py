"""Ranges and updates as a user meets them: calls, errors, tuning, lookups, files, REST and C."""

import ctypes
import json
import pickle

import httpx
import numpy as np
import pytest
from scipy.special import softmax
from typer.testing import CliRunner

import tilewright as tw
from tensor_ir.task import Task
from tests.building import kernel_for, matmul, require_program
from tests.codegen.consumers import STRICT, check_call
from tests.processes import Daemon
from tilewright.cli.main import app
from tilewright_runtime.sizes import Dim
from tuner.batch_files.batch_file import read_batch
from tuner.ranges.cover import best_cover
from tuner.ranges.parts import cut
from tuner.spaces import space_for

RNG = np.random.default_rng(0)
APPEND = {
    "program": "Y[j,d] = where(p <= j < p + t, pad(new[j-p,d], 0), cache[j,d])",
    "inputs": {"cache": [16, 5], "new": ["t", 5]},
    "dims": {"p": [0, 15], "t": [1, 8]},
    "updates": {"Y": "cache"},
}


def drawn(*shape):
    return RNG.standard_normal(shape, np.float32)


def assert_multiplies(kernel, m, n, k):
    a, b = drawn(m, k), drawn(k, n)
    np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)


def test_one_kernel_serves_every_size_in_any_order_also_into_out_and_after_pickling():
    weights = drawn(7, 19)
    kernel = kernel_for(matmul("1..20", 19, 7)).bind(B=weights)
    for m in (3, 3, 20, 1, 1, 13):
        a, out = drawn(m, 7), np.empty((m, 19), np.float32)
        assert kernel(a, out=out) is out
        np.testing.assert_allclose([out, kernel(a)], [a @ weights] * 2, atol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel))(a), out)


@pytest.mark.parametrize(
    ("a", "b", "rows", "cause"),
    [
        ((21, 3), (3, 4), 21, "the size m is 21 in input A, but it was compiled for 1 to 20"),
        ((0, 3), (3, 4), 0, "the size m is 0"),
        ((5, 3), (6, 4), 5, "disagree on a size: k is 3 in input A, but input B has 6"),
        ((5, 3), (3, 4), 6, r"must have shape \(5, 4\)"),
        ((5,), (3, 4), 5, "input A must have shape"),
    ],
)
def test_a_bad_size_is_named_before_anything_is_written(a, b, rows, cause):
    kernel, out = kernel_for(matmul("1..20", 4, "1..9")), np.zeros((rows, 4), np.float32)
    assert_multiplies(kernel, 5, 4, 3)
    with pytest.raises(tw.ArgumentError, match=cause):
        kernel(drawn(*a), drawn(*b), out=out)
    assert not out.any()


def test_a_bound_input_fixes_its_size():
    kernel = kernel_for(matmul(2, 4, "1..9")).bind(B=drawn(3, 4))
    out = kernel(drawn(2, 3))
    with pytest.raises(tw.ArgumentError, match="disagree"):
        kernel(drawn(2, 9), out=out)


def test_an_update_writes_only_its_rows_and_a_full_cache_is_left_alone():
    kernel, cache, new = kernel_for(APPEND), np.zeros((16, 5), np.float32), drawn(3, 5)
    assert kernel(cache, new, p=13) is cache
    assert np.array_equal(cache[13:], new) and not cache[:13].any()
    for sizes, cause in (({"p": 14}, "cache is full"), ({}, "pass p="), ({"p": -1}, "the size p")):
        with pytest.raises(tw.ArgumentError, match=cause):
            kernel(cache, new + 1, **sizes)
    assert np.array_equal(cache[13:], new) and not cache[:13].any()


def test_an_update_does_the_work_of_its_rows_however_large_the_cache():
    def flops(capacity):
        workload = APPEND | {"inputs": {"cache": [capacity, 5], "new": ["t", 5]}}
        task = Task.parse(workload)
        return task.plan(space_for(task.workload.program, task.target).seeds()[0]).graph.flops

    assert flops(2**20) == flops(32)


def test_attention_reads_its_cache_only_up_to_its_length():
    sizes = {"m": "t", "n": "p + t", "capacity": 40, "dims": {"t": "1..8", "p": "0..39"}}
    kernel = kernel_for({"op": "attention", "heads": 2, "d": 8, "causal": True} | sizes)
    q, (k, v) = drawn(2, 3, 8), drawn(2, 2, 40, 8)
    k[:, 20:] = v[:, 20:] = np.nan
    scores = np.where(np.tri(3, 20, 17), q @ k[:, :20].mT / np.sqrt(8), -np.inf)
    np.testing.assert_allclose(kernel(q, k, v, p=17), softmax(scores, -1) @ v[:, :20], atol=1e-5)


def test_all_pieces_of_a_lookup_share_one_packed_copy_of_the_weights():
    task = Task.parse(matmul("1..512", 576, 576, constants=["B"]))
    plan = task.plan(tw.lookup(task.workload).schedule)
    assert plan.pieces and plan.memory.packed_bytes < 1.1 * 576 * 576 * 4


def test_the_effort_goes_to_the_expected_sizes():
    parts = cut(Dim("t", 1, 512), (1, 8, 64), [20, 24, 30, 200])
    assert [part.dim[1:] for part in parts] == [(1, 1), (2, 30), (31, 200), (201, 512)]
    assert max(parts, key=lambda part: part.share) == parts[1]


def test_a_cover_changes_its_schedule_only_where_that_pays():
    def ends(times_of_small):
        latencies = [{"small": seconds, "large": 1.0} for seconds in times_of_small]
        return best_cover([2, 8, 32, 128], [0.25] * 4, latencies)[1]

    (end, first), (_, last) = ends([0.5, 0.5, 2, 4])
    assert (first, last) == ("small", "large") and 8 <= end < 32
    assert [schedule for _, schedule in ends([0.999, 1, 2, 4])] == ["large"]


def test_a_tuned_range_is_stored_explained_and_used_for_one_size_in_it():
    work = matmul("1..40", 24, 16)
    tuned = tw.tune(work, trials=4)
    found, inside = tw.lookup(work), tw.lookup(matmul(17, 24, 16))
    assert (found.match, found.schedule, found.checked) == ("exact", tuned.schedule, True)
    assert inside.match == "nearest" and inside.origin["adapted_from"]["dims"] == {"n0": [1, 40]}
    for kernel, m in ((found, 1), (found, 40), (inside, 17)):
        assert_multiplies(kernel, m, 24, 16)
    explained = CliRunner().invoke(app, ["explain", "matmul", "m=1..40", "n=24", "k=16"])
    assert explained.exit_code == 0 and "1..40" in explained.stdout


def test_a_table_and_a_command_take_a_range_but_no_thousands_as_one():
    (entry,) = read_batch(b"op,m,n,k\nmatmul,1..512,8,8\n", "layers.csv").entries
    assert entry.workload.key == tw.Workload.parse(matmul([1, 512], 8, 8)).key
    refused = CliRunner().invoke(app, ["lookup", "matmul", "m=1,024", "n=8", "k=8"])
    assert "m must be a whole number" in str(refused.exception) + refused.output


@pytest.mark.slow
def test_a_server_tunes_lists_and_serves_a_range():
    work = matmul("1..12", 8, 8)
    with Daemon("serve", "--port", 0) as server, tw.Client(server.address) as client:
        client.tune(work, trials=3)
        kernel = client.lookup(work)
        listed, *_ = httpx.get(f"{server.address}/v1/schedules", trust_env=False).json()["items"]
    assert (listed["input_shapes"], listed["dims"]) == ([[12, 8], [8, 8]], {"m": [1, 12]})
    assert kernel.match == "exact"
    assert_multiplies(kernel, 5, 8, 8)


def test_the_c_export_takes_the_size_and_refuses_one_out_of_range(tmp_path):
    kernel = tw.lookup(matmul("1..200", 24, 16))
    assert json.loads(kernel.export("json"))["schedule"]["pieces"]
    (source := tmp_path / "kernel.c").write_text(kernel.export("c"))
    shared = tmp_path / "kernel.so"
    check_call(require_program("gcc"), *STRICT, "-shared", "-fPIC", source, "-o", shared, "-lm")
    run, scratch, b = (
        ctypes.CDLL(str(shared)).tw_matmul_run,
        np.empty(2**22, np.uint8),
        drawn(16, 24),
    )
    for m, status in ((1, 0), (37, 0), (200, 0), (201, 1)):
        a, out = drawn(m, 16), np.zeros((m, 24), np.float32)
        *tensors, memory = (ctypes.c_void_p(array.ctypes.data) for array in (a, b, out, scratch))
        assert run(*tensors, ctypes.c_int64(m), None, memory) == status
        np.testing.assert_allclose(out, 0 if status else a @ b, atol=1e-4)
