"""Tuning inside a model. The kernels really run, but the times that decide are made up."""

import pytest

import tilewright as tw
from db.results import Best
from tensor_ir.trial import Status
from tests.linked_models import Draft
from tests.tilewright.test_models import assert_right, saved
from tilewright.models import compile_onnx
from tuner.models import searching
from tuner.models.contests import Contests, Times, compared
from tuner.models.linking import blueprint

CHAIN = """chain (float[16,32] x) => (float[16,32] y) {
    a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w) }"""


@pytest.fixture
def chain(tmp_path):
    return saved(tmp_path, CHAIN, u=(32, 32), v=(32, 32), w=(32, 32))


@pytest.fixture
def one_contest(monkeypatch):
    """Grants new candidates once, and has every challenger take half the time."""
    grant, hold = searching.ModelSearch._grant, Contests.hold

    def once(self):
        return {} if any(own.asked for own in self._standings) else grant(self)

    def halved(self, challenger, seconds):
        first_s = hold(self, challenger, 0).first_s
        return Times(first_s, [latency_s / 2 for latency_s in first_s])

    monkeypatch.setattr(searching.ModelSearch, "_grant", once)
    monkeypatch.setattr(Contests, "hold", halved)


def first_layer(path, **options):
    defaults = dict.fromkeys(["dims", "seconds", "threads", "db", "server", "token", "progress"])
    compiled = compile_onnx(path, precision="float32", target="cpu", **defaults | options)
    assert_right(compiled.model, path)
    return compiled.layers[0].answer


@pytest.mark.slow
def test_the_choice_is_checked_and_remembered_beside_the_result(chain, one_contest, results):
    first = first_layer(chain)
    results.register(first.task)
    results.publish(first.task, Best(first.schedule, 1e-6), None)
    chosen = first_layer(chain, seconds=600)
    assert chosen.schedule != first.schedule and chosen.checked
    assert first_layer(chain).schedule == chosen.schedule
    assert results.best(first.task).schedule == first.schedule


@pytest.mark.slow
def test_nothing_changes_unless_the_whole_model_is_faster(chain, one_contest, results, monkeypatch):
    monkeypatch.setattr(searching.ModelSearch, "_verdict", lambda *_: 0.9)
    first, kept = first_layer(chain), first_layer(chain, seconds=600)
    assert kept.schedule == first.schedule == results.best(first.task).schedule
    assert results.model_choice(first.task) is None


@pytest.mark.slow
def test_a_fast_but_wrong_kernel_is_not_used(chain, one_contest, results, faults):
    faults("wrong")
    first, kept = first_layer(chain), first_layer(chain, seconds=600)
    assert kept.schedule == first.schedule
    assert [trial.status for trial in results.trials(first.task)] == [Status.WRONG]


@pytest.mark.slow
def test_an_interrupt_stores_the_leaders(chain, one_contest, results, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(searching.ModelSearch, "_verdict", interrupt)
    monkeypatch.setattr(searching, "_OVERTIME_S", 600)
    first = first_layer(chain)
    with pytest.raises(KeyboardInterrupt, match="is stored"):
        tw.compile_model(chain, seconds=600)
    assert first_layer(chain).schedule == results.best(first.task).schedule != first.schedule


@pytest.mark.slow
def test_a_tuned_model_with_a_new_kernel_is_saved_whole(chain, one_contest, tmp_path):
    tw.compile_model(chain, seconds=600).save(tmp_path / "tuned.tw")
    assert_right(tw.load(tmp_path / "tuned.tw"), chain)


@pytest.mark.slow
def test_a_crash_costs_one_contest():
    draft = Draft()
    graph = draft.graph(y=draft.dense(draft.input("x", 16, 32), draft.weight(32, 32)))
    first = blueprint(graph, draft.layers(), draft.target)
    with Contests(first, graph.elements) as contests:
        assert len(contests.first_s()) == 1
        contests._timer._running[0].kill()
        assert contests.hold(first, 0) is None
        assert all(contests.hold(first, 0).challenger_s)


@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([(10, 8), (12, 9.6), (11, 8.8)], id="drift"),
        pytest.param([(40, 8), (50, 8), (10, 8)], id="interruptions"),
        pytest.param([(40, 8), (10, 30)], id="no clean round"),
    ],
)
def test_a_disturbance_does_not_change_a_ratio(pairs):
    (first_s,), (challenger_s,) = compared([[[old], [new]] for old, new in pairs])
    assert challenger_s / first_s == pytest.approx(0.8)
