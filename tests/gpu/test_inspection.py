"""The check on the device must raise its alarm exactly where the host's check finds a fault."""

import numpy as np
import pytest

from measure.cases import GUARD_BYTES, POISON, Guarded, draw_cases
from measure.gpu.inspection import Inspector, Mirror
from measure.reference.sampling import choose_grids
from tensor_ir.workload import Workload

pytestmark = pytest.mark.usefixtures("cupy")
DTYPES = ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int64", "bool"]


class Bench:
    """Plays a kernel: it writes chosen bytes to the device, and asks the inspector about them."""

    def __init__(self, work):
        program = Workload.parse(work).program
        (self.tensor,), (self.case,) = program.outputs, draw_cases(program, offset=0)
        self.mirror = Mirror(Guarded(self.tensor.size_bytes, 0))
        self.inspector = Inspector(program, self.case, [self.mirror])
        (self.expected,) = self.case.expectations
        self.case.problem = lambda *_: "alarm"  # the host is asked only after an alarm

    def right(self, end="low"):
        output = np.zeros(self.tensor.shape, self.tensor.array_dtype)
        output.ravel()[self.expected.flat_places()] = np.ravel(getattr(self.expected, end))
        return output

    def raises_alarm(self, output, start=GUARD_BYTES):
        self.inspector.poison_outputs()
        data = output.reshape(-1).view(np.uint8)
        self.mirror.device[start : start + data.size].set(data)
        return self.inspector.problem(True) is not None

    def agrees_with_host(self, output):
        return self.raises_alarm(output) == bool(self.case.mismatch([output]))


def scaling(dtype, shape=(5, 61)):
    body = "X[i,j] > 0" if dtype == "bool" else "X[i,j] * 70"
    body = f"where({body}, 1, 0)" if dtype == "bool" else body
    return {"program": f"Y[i,j] = {body}", "inputs": {"X": list(shape)}, "outputs": {"Y": dtype}}


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_ends_of_a_range_pass_and_their_neighbours_are_judged_as_on_the_host(dtype):
    bench, rng = Bench(scaling(dtype)), np.random.default_rng(0)
    alarms = 0
    for end in ("low", "high"):
        assert not bench.raises_alarm(bench.right(end))
        for step in [1, -1] * 4:
            output = bench.right(end)
            bits = output.reshape(-1).view(f"i{output.itemsize}")
            bits[rng.integers(bits.size) :][:1] += step
            assert bench.agrees_with_host(output)
            alarms += bench.raises_alarm(output)
    assert alarms


def test_poison_is_found_outside_the_sample_and_so_is_a_stray_write(monkeypatch):
    monkeypatch.setattr("measure.cases.choose_grids", lambda *given: choose_grids(*given, 3000))
    bench = Bench(scaling("float16", (90, 70)))
    unchecked = np.setdiff1d(np.arange(90 * 70), bench.expected.flat_places())
    output = bench.right()
    assert not bench.raises_alarm(output) and not bench.case.mismatch([output])
    assert bench.raises_alarm(output.ravel()[:-1])
    assert bench.raises_alarm(np.append(output, output[0, 0]))
    assert bench.raises_alarm(np.append(output[0, 0], output), start=GUARD_BYTES - 2)
    output.view(np.uint16).ravel()[unchecked[-1]] = POISON
    assert bench.raises_alarm(output)


def test_nan_passes_only_where_it_is_expected():
    bench = Bench({"program": "Y[i] = sqrt(X[i])", "inputs": {"X": [64]}})
    bench.case.expectations[0].is_nan[0] = True
    bench.inspector = Inspector(bench.inspector._program, bench.case, [bench.mirror])
    output = bench.right()
    output[0] = np.nan
    assert not bench.raises_alarm(output)
    assert bench.raises_alarm(np.nan_to_num(output))
    assert bench.raises_alarm(np.full_like(output, np.nan))


def test_a_changed_input_is_named():
    bench = Bench(scaling("float32"))
    del bench.case.problem
    (mirror,) = bench.inspector._inputs
    mirror.device[GUARD_BYTES : GUARD_BYTES + 4].set(np.zeros(4, np.uint8))
    assert bench.raises_alarm(bench.right())
    assert bench.inspector.problem(True) == "it changed an input"
