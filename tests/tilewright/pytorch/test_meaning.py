"""Aliasing, updates, promotion, errors and modes are eager's, with our kernels in use."""

import math
import re
import threading

import pytest

import tilewright as tw

pytestmark = pytest.mark.slow


def compiled(torch, model, **options):
    return torch.compile(model, backend="tilewright", **options)


def left():
    return {row.name: row.reason for r in tw.torch_reports() for row in r.rows if row.reason}


def agree(torch, counts, model, *inputs, then=None, **options):
    """The first call is eager's own, so the second must agree, and must run a kernel."""
    fast = compiled(torch, model, **options)
    fast(*inputs)
    runs, inputs = counts.runs, then or inputs
    torch.testing.assert_close(fast(*inputs), model(*inputs), equal_nan=True, check_stride=True)
    assert counts.runs > runs


def test_results_are_the_tensors_and_views_that_eager_returns(torch, counts):
    def model(total, x):
        total.add_(x.exp())
        y = (x.t() * 2).relu()
        return total, total[1:], y, y.t()[0], y, x.t()

    fast = compiled(torch, model)
    for _ in range(2):
        total, x = torch.zeros(3, 4), torch.zeros(3, 4)
        same, part, y, row, again, turned = fast(total, x)
    assert counts.runs and same is total and again is y and y.stride() == (1, 4)
    part.mul_(10), row.fill_(7), turned.fill_(5)
    assert total[:, 0].tolist() == [1, 10, 10] and y[0].tolist() == [7, 0, 0] and x.min() == 5


def test_an_update_comes_between_the_reads_around_it_whichever_arguments_overlap(torch, counts):
    def model(a, b):
        before, kept = b * 2, b.clone()
        view = before.t()
        a.add_(1)
        before.mul_(3)
        return before + b + kept, view + 1

    fast = compiled(torch, model)
    fast(torch.ones(2, 2), torch.ones(2, 2))
    runs, x = counts.runs, torch.ones(2, 2)
    assert [y[0, 0].item() for y in fast(x, x[:])] == [9, 7] and counts.runs > runs


def test_operands_are_promoted_and_16_bit_results_rounded_as_in_eager(torch, counts):
    def model(whole, half):
        return (whole * 1000.0).relu(), torch.where(half > 0, whole, 0.5) * whole, half * 512 / 512

    tame = torch.ones(9, dtype=torch.int32), torch.ones(9, dtype=torch.float16)
    agree(torch, counts, model, *tame, then=(tame[0] * 3_000_000, tame[1] * 200))
    assert set(left()) <= {"gt", "scalar_tensor", "_to_copy"}


def test_powers_and_a_float64_row_hidden_by_the_lowest_number(torch, counts):
    def model(x, q, mask):
        attended = torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)
        return x**1.3, x**0.5, x**-0.5, attended

    q, mask = torch.randn(1, 2, 3, 4).double(), torch.zeros(3, 3).double()
    hidden = mask.index_fill(0, torch.tensor([1]), torch.finfo(torch.float64).min)
    special = torch.tensor([-math.inf, -0.0, math.nan, -2])
    agree(torch, counts, model, torch.ones(4), q, mask, then=(special, q, hidden))
    assert not left()


def test_a_float16_root_of_minus_zero_has_eagers_sign(torch, counts):
    ones = torch.ones(3, dtype=torch.float16)
    agree(torch, counts, lambda x: (x**-0.5).relu(), ones, then=(ones * -0.0,))


def test_exponents_and_added_numbers_are_narrowed_to_16_bits(torch, counts):
    x = torch.tensor([100.5, 1e20], dtype=torch.bfloat16)
    agree(torch, counts, lambda x: (x**1.3, x - 100.3, 100.3 - x), x)
    assert not left()


def test_layer_norm_of_any_constant_row_is_zero(torch, counts):
    norm, values = torch.nn.LayerNorm(1000, eps=1e-12), torch.tensor([0.1, -1000.37, 7, 1e18])
    agree(torch, counts, norm, torch.randn(4, 1000), then=(values[:, None].repeat(1, 1000),))


def test_an_operator_that_only_raises_does_so_after_the_updates_before_it(torch, counts):
    def model(x, calls):
        calls.add_(1)
        torch._assert_async(x[0, 1] == 0, "not diagonal")
        torch.linalg.cholesky(x * 2)
        calls.add_(10)
        return x.exp()

    fast, calls = compiled(torch, model), torch.zeros(())
    fast(torch.eye(3), calls)
    runs = counts.runs
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-torch.eye(3), calls)
    with pytest.raises(RuntimeError, match="not diagonal"):
        fast(torch.ones(3, 3), calls)
    assert calls == 13 and counts.runs > runs


def test_modes_that_the_function_sets_hold_for_their_own_operators(torch, counts):
    linear = torch.nn.Linear(4, 4)

    def model(x):
        y = linear(x).relu()
        with torch.enable_grad():
            tracked = linear(y)
        with torch.autocast("cpu"):
            narrow = linear(y)
        return y, tracked, narrow

    agree(torch, counts, model, torch.ones(2, 4), mode="max-autotune")
    y, tracked, _ = compiled(torch, model, mode="max-autotune")(torch.ones(2, 4))
    (gradient,) = torch.autograd.grad(tracked, linear.bias, torch.ones(2, 4))
    assert not y.requires_grad and not torch.is_grad_enabled() and gradient.tolist() == [2] * 4


def test_arguments_weights_and_results_can_still_be_resized(torch, counts):
    linear, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    fast = compiled(torch, linear)
    for tensor in (fast(x), fast(x), x, linear.weight.data):
        assert tensor.resize_(1000).zero_().numel() == 1000
    assert counts.runs


def test_an_operator_that_we_cannot_take_is_all_that_stays_with_pytorch(torch, counts):
    nn, functional = torch.nn, torch.nn.functional
    rms, instance, gru, lstm = (
        nn.RMSNorm(4),
        nn.InstanceNorm2d(3),
        nn.GRUCell(4, 4),
        nn.LSTMCell(4, 4),
    )
    linear, pool, training = nn.Linear(4, 4), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(3)

    def model(x, image):
        awkward = [
            rms(x), instance(image), gru(x), lstm(x)[0], functional.cosine_similarity(x, x + 1),
            functional.pad(image, (1, 1, 1, 1), "circular"), linear(x[0]), training(image),
            pool(image.contiguous(memory_format=torch.channels_last)), x.as_strided((2,), (3,)),
            torch.rand(3).floor(), x[x > 0].sum(), x * x.sum().item(), torch.vmap(torch.dot)(x, x),
            torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), torch.fft.fft(x).abs(),
        ]  # fmt: skip
        return [y.erf() for y in awkward]

    first, then = ((sign * torch.rand(2, 4), torch.randn(2, 3, 4, 4)) for sign in (1, -1))
    agree(torch, counts, model, *first, then=then, fullgraph=True)
    (report,) = tw.torch_reports()
    counted = (re.search(r"erf\*?(\d*)[+)]", row.name) for row in report.rows if not row.reason)
    assert sum(int(found[1] or 1) for found in counted if found) == 16
    assert training.num_batches_tracked == 3


def test_numbers_that_dynamo_makes_symbolic_are_followed(torch, counts):
    norm = torch.nn.LayerNorm(4)

    def model(x, scale):
        return (norm(x).view(x.shape[0] * 2, -1) * scale).relu()

    fast = compiled(torch, model, dynamic=True)
    for rows, scale, norm.eps in ((3, 0.5, 1e-5), (3, 2.5, 1e-5), (5, 2.5, 1e-5), (3, 0.5, 4.0)):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(x, scale), model(x, scale))
    assert counts.runs and set(left()) <= {"item", "mul", "view"}


def test_winograd_does_not_spread_a_nan(torch, counts, monkeypatch):
    from search_space.space import ScheduleSpace

    seeds = ScheduleSpace.seeds
    monkeypatch.setattr(
        ScheduleSpace,
        "seeds",
        lambda space: [s for s in seeds(space) if any("winograd" in r for r in s.rewrites)],
    )
    conv, x = torch.nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 16, 16)
    fast = compiled(torch, conv)
    fast(x)
    runs = counts.runs
    torch.testing.assert_close(fast(x), conv(x), rtol=1e-4, atol=1e-4)
    x[0, 0, 5, 5] = math.nan
    assert counts.runs == runs + 1 and fast(x).isnan().sum() == 32 * 3 * 3


def test_a_first_call_does_not_disturb_the_calls_of_another_thread(torch, counts, monkeypatch):
    from tilewright.pytorch import recording

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
    fast, x, results = compiled(torch, model, dynamic=True), torch.randn(9, 4), []
    fast(x)
    is_composite = recording._is_composite

    def call_elsewhere_while_recording(target):
        thread = threading.Thread(target=torch.no_grad()(lambda: results.append(fast(x))))
        thread.start()
        thread.join()
        results.append("waited")
        return is_composite(target)

    monkeypatch.setattr(recording, "_is_composite", call_elsewhere_while_recording)
    torch.testing.assert_close(fast(x[:1].clone()), model(x[:1]))  # a size of 1 has its own graph
    assert results and results[1::2] == ["waited"] * (len(results) // 2)
    torch.testing.assert_close(results[::2], [model(x)] * (len(results) // 2))
