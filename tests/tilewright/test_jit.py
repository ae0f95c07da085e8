"""`tw.jit`, as a user calls it."""

import inspect
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from math import sqrt

import numpy as np
import pytest
from numba import prange

import tilewright as tw
from db.results import Best
from tensor_ir.task import Task
from tensor_ir.trial import Status
from tests.loop_nests import assert_same, description_of, outcome, space_of

RNG = np.random.default_rng(0)
WEIGHT = 0.25


def smooth(x, y, scale=1.0, *, first=1):
    for i in prange(first, x.shape[0] - 1):
        y[i] = scale * WEIGHT * (x[i - 1] + x[i + 1]) + sqrt(2.0)
    return y


def histogram(x, at, counts):
    n = len(x)
    for i in range(n):
        x[i] = 2 * x[i]
    for i in range(n):
        counts[at[i]] += x[i]
    total = 0.0
    for i in range(len(counts)):
        total += counts[i]
    return total / n


def relax(u, tolerance):
    v, change, sweeps = u.copy(), 1.0, 0
    while change > tolerance:
        change = 0.0
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
                change = max(change, abs(v[i, j] - u[i, j]))
        u, v = v, u
        sweeps += 1
    return sweeps


def chaotic(x, steps):
    for i in range(len(x)):
        for _ in range(steps):
            x[i] = 3.9 * x[i] - 3.9 * x[i] * x[i]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def test_a_bare_jit_takes_any_call_that_python_does_and_stores_nothing(db_path):
    jitted, x, y = tw.jit(smooth), RNG.random(50), np.zeros(50)
    assert jitted.report() == "smooth: not called yet"
    assert jitted(x, y, 3.0) is y
    np.testing.assert_allclose(y, smooth(x, np.zeros(50), 3.0))
    assert "predicted" in jitted.report() and "vectors of" in jitted.report()
    for named in ({"scale": 2}, {"first": 7}, {"scale": np.float32(0.5)}):
        np.testing.assert_allclose(
            jitted(y=np.zeros(50), x=x, **named), smooth(x, np.zeros(50), **named)
        )
    np.testing.assert_allclose(jitted(x[:9], np.zeros(9)), smooth(x[:9], np.zeros(9)))
    assert not db_path.exists()
    assert pickle.loads(pickle.dumps(jitted)).py_func is smooth
    with pytest.raises(TypeError, match="missing"):
        jitted(x)


@pytest.mark.parametrize(
    ("views", "reason"),
    [
        (lambda a: (a[:20], a[1:21]), "overlap"),
        (lambda a: (a[:40:2], a[40:60][::-1]), "strided"),
        (lambda a: (a[:20].astype(np.complex128), a[20:40].astype(np.complex128)), "complex128"),
        (lambda a: (a[:20].astype(np.float16), a[20:40]), "plain Python"),
        (lambda a: (a[:20].astype(">f8"), a[20:40]), "plain Python"),
        (lambda a: ((9 * a[:20]).astype(np.int32), a[20:40].astype(np.float32)), "predicted"),
        (lambda a: (pickle.loads(pickle.dumps(a[:20])), a[20:40]), "predicted"),
    ],
)
def test_unusual_arrays_give_pythons_result(views, reason):
    jitted, memory = tw.jit(smooth), RNG.random(60)
    ours, theirs = views(memory.copy()), views(memory.copy())
    jitted(*ours)
    smooth(*theirs)
    assert_same(ours, theirs, 1e-6)
    assert reason in jitted.report()


def test_strided_arrays_are_copied_where_that_pays():
    jitted, ours = tw.jit(chaotic), RNG.random(20)
    theirs = ours.copy()
    jitted(ours[::2], 6)
    chaotic(theirs[::2], 6)
    np.testing.assert_allclose(ours, theirs)
    assert "copied its strided arrays" in jitted.report()


def test_an_index_out_of_bounds_writes_nothing():
    y = np.zeros(9)
    with pytest.raises(
        IndexError, match=rf"line {line_of(smooth, 'y[i] =')}: `y\[i\]` reaches index 18"
    ):
        tw.jit(smooth)(np.ones(20), y)
    assert not y.any()
    y.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        tw.jit(smooth)(np.ones(9), y)


def test_the_affine_parts_around_an_index_from_data_are_compiled():
    jitted, arguments = tw.jit(histogram), [RNG.random(40), RNG.integers(0, 8, 40), np.zeros(8)]
    assert_same(outcome(jitted, arguments), outcome(histogram, arguments))
    report = jitted.report()
    assert f"line {line_of(histogram, 'at[i]')}: the index `at[i]` is not affine" in report
    assert report.count("predicted") == 2 and report.count("under Numba") == 1
    arguments[1][-1], before = 8, arguments[0].copy()
    with pytest.raises(IndexError):
        jitted(*arguments)
    assert (arguments[0] == before).all() and not arguments[2].any()


def test_the_sweep_inside_a_while_loop_is_compiled():
    jitted, arguments = tw.jit(relax), [RNG.random((64, 64)), 0.2]
    assert_same(outcome(jitted, arguments), outcome(relax, arguments))
    assert "a while loop" in jitted.report() and "predicted" in jitted.report()


def first_negative(x, y):
    for i in range(len(x)):
        y[i] = x[i] - 0.5
    seen = 0.0
    for i in range(len(y)):
        seen += y[int(x[i] * 3)]
    for i in range(len(y)):
        if y[i] < 0:
            return i, seen
    return -1, np.sum(y)


def test_parts_pass_on_their_variables_and_may_return_early():
    jitted = tw.jit(first_negative)
    for x in (np.array([0.9, 0.7, 0.2, 0.1]), np.full(4, 0.8)):
        assert_same(outcome(jitted, [x, np.zeros(4)]), outcome(first_negative, [x, np.zeros(4)]))
    assert jitted.report().count("predicted") == 1


def test_a_bound_that_keeps_changing_is_left_to_numba():
    jitted, x = tw.jit(smooth), RNG.random(16)
    for first in range(1, 11):
        np.testing.assert_allclose(
            jitted(x, np.zeros(16), first=first), smooth(x, np.zeros(16), first=first)
        )
    assert "more than 8 values" in jitted.report()


def test_threads_may_call_at_once():
    jitted, xs = tw.jit(smooth), RNG.random((16, 500))
    with ThreadPoolExecutor(4) as pool:
        ours = list(pool.map(lambda n: jitted(xs[n], np.zeros(500), float(n)), range(16)))
    assert_same(ours, [smooth(xs[n], np.zeros(500), n) for n in range(16)])


def test_what_is_no_function_is_refused():
    with pytest.raises(tw.InputError, match="give seconds by name"):
        tw.jit(10)
    with pytest.raises(tw.InputError, match="seconds must be above 0"):
        tw.jit(seconds=-1)


@pytest.mark.slow
def test_tuning_runs_on_copies_and_a_second_process_compiles_nothing(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
            import sys, numpy as np, tilewright as tw

            @tw.jit(seconds=2)
            def add_product(C, A):
                for i in range(C.shape[0]):
                    for j in range(i + 1):
                        for k in range(A.shape[1]):
                            C[i, j] += A[i, k] * A[j, k]

            C, A = np.zeros((200, 200)), np.random.default_rng(0).random((200, 150))
            add_product(C, A)
            assert np.allclose(C, np.tril(A @ A.T))
            print(add_product.report(), {"sqlalchemy", "codegen.builder"} & set(sys.modules))
        """)
    )
    first, second = (subprocess.check_output([sys.executable, script], text=True) for _ in range(2))
    assert "tuned and checked against Numba" in first and "sqlalchemy" in first
    assert second.startswith(first.rpartition(" {")[0]) and second.endswith("set()\n")


@pytest.mark.slow
def test_where_numba_has_won_its_kernel_runs_and_ours_is_exported(results):
    jitted, arguments = tw.jit(smooth), [RNG.random(50), np.zeros(50), 2.0]
    source = f"from math import sqrt\nWEIGHT = {WEIGHT}\n{inspect.getsource(smooth)}"
    inputs = {"x": [50], "y": [50], "scale": 1.0, "first": 1}
    task = Task.parse({"loops": source, "inputs": inputs, "dtype": "float64"})
    results.register(task)
    results.publish(task, Best(space_of(task.workload.program).as_written("parallel"), 1e-6), None)
    assert_same(outcome(jitted, arguments), outcome(smooth, arguments))
    assert "as written, under numba.njit(parallel=True" in jitted.report()
    ours, theirs = arguments[0].copy(), arguments[0].copy()
    assert_same([jitted(ours, ours)], [smooth(theirs, theirs)])
    assert "overlap" in jitted.report()
    with pytest.raises(IndexError):
        jitted(np.ones(60), np.zeros(50))
    assert "tw_smooth_run" in tw.lookup(task.workload, format="c").export("c")


@pytest.mark.slow
def test_where_rounding_changes_the_result_only_exact_schedules_pass(results):
    jitted, arguments = tw.jit(chaotic, seconds=5), [RNG.random(2000), 200]
    assert_same(outcome(jitted, arguments), outcome(chaotic, arguments), 0)
    trials = results.trials(Task.parse(description_of(chaotic, arguments)))
    assert {t.status for t in trials if not t.schedule.loops.is_exact} <= {
        Status.REJECTED,
        Status.DUPLICATE,
    }
    assert any(t.latency_s and not t.schedule.loops.numba for t in trials)
