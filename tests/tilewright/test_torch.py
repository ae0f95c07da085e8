"""Small models, made here. Timing decides nothing in these tests: every right region is used."""

import pytest

import tilewright as tw
from tests.building import require_module
from tests.processes import Daemon

pytestmark = pytest.mark.slow


@pytest.fixture
def torch(monkeypatch):
    require_module("torch")
    import torch

    from tilewright.pytorch import judging, report

    monkeypatch.setattr(judging, "_SLOWEST_KEPT_RATIO", float("inf"))
    torch.manual_seed(0)
    torch.compiler.reset()
    report.latest.clear()
    with torch.no_grad():
        yield torch
    report.torch_reports()  # which waits for the background


def compiled(torch, model, **options):
    return torch.compile(model, backend="tilewright", options=options or None)


def agree(torch, fast, model, *inputs):
    """The first call gives eager's own result, so the second is the one that counts."""
    for _ in range(2):
        found, expected = (call(*(x.clone() for x in inputs)) for call in (fast, model))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_stride=True)


def rows():
    return [row for report in tw.torch_reports() for row in report.rows]


def replaced():
    return [row.name.partition("(")[2][:-1] for row in rows() if not row.reason]


def convolutions(torch):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(
                nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(inplace=True), nn.MaxPool2d(2)
            )
            self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
            self.norm.running_mean.normal_()
            self.head = nn.Linear(16, 5)

        def forward(self, x):
            x = self.stem(x)
            y = self.norm(self.conv(x))
            y += x
            return self.head(y.relu().mean((2, 3)))

    return Block().eval()


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_a_convolutional_model_in_either_layout_and_with_changing_weights(torch, is_channels_last):
    model, x = convolutions(torch), torch.randn(2, 3, 20, 24)
    if is_channels_last:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    agree(torch, fast := compiled(torch, model), model, x)
    assert len(rows()) == 1 and replaced()[0].startswith("convolution*2+relu*2+max_pool2d")
    first = fast(x)
    for change in (
        lambda: model.conv.weight.mul_(2),
        lambda: model.head.weight.data.add_(1),
        lambda: model.norm.running_var.fill_(4),
        lambda: setattr(model.head, "weight", torch.nn.Parameter(torch.randn(5, 16))),
    ):
        kept = first.clone()
        change()
        torch.testing.assert_close(fast(x), model(x), rtol=1e-3, atol=1e-4)
        assert torch.equal(first, kept)
    assert len(tw.torch_reports()) == 1 and "replaced (predicted)" in str(tw.torch_reports()[0])


def test_an_encoder_layer_is_one_region_and_a_hidden_row_gives_zeros(torch):
    nn, functional = torch.nn, torch.nn.functional
    linears, norm = nn.ModuleList(nn.Linear(16, 16) for _ in range(5)), nn.LayerNorm(16)

    def model(x, mask):
        q, k, v = (linear(x).view(2, 7, 2, 8).transpose(1, 2) for linear in linears[:3])
        y = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(2, 7, 16)
        return functional.gelu(linears[4](norm(linears[3](y) + x)))

    x, mask, fast = (
        torch.randn(2, 7, 16),
        torch.ones(2, 1, 7, 7, dtype=torch.bool),
        compiled(torch, model),
    )
    agree(torch, fast, model, x, mask)
    assert (
        len(rows()) == 1 and replaced()[0].startswith("addmm*5+") and "attention" in replaced()[0]
    )
    mask[0, 0, 3] = False
    agree(torch, fast, model, x, mask)


def test_unsupported_operators_breaks_updates_and_strides_give_eagers_result(torch):
    linear = torch.nn.Linear(6, 6)

    def model(x, total):
        y = torch.cumprod(linear(x).relu(), 0)
        total.add_(y.sum())
        if y.sum() > 0:  # a graph break
            y = y * 2
        y[0] = 0
        return linear(y.t().contiguous().t()).tanh().t(), total, x[1:]

    x, fast = torch.randn(6, 5).t(), compiled(torch, model)
    totals = torch.zeros(2)
    for _ in range(3):
        found, expected = fast(x, totals[0]), model(x, totals[1])
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_stride=True)
    assert totals[0] > 0 and found[2].data_ptr() == x[1:].data_ptr()
    assert ("cumprod", "there is no program for it") in [row[:2] for row in rows()] and replaced()


def test_an_update_of_an_alias_gradients_and_randomness_stay_with_pytorch(torch):
    def update(a, b):
        a.mul_(2)
        return (b + 1).relu()

    fast = compiled(torch, update)
    fast(torch.ones(4), torch.ones(4))
    x = torch.ones(4)
    assert fast(x, x.view(4)).tolist() == [3] * 4

    linear = torch.nn.Linear(4, 2)
    with torch.enable_grad():
        compiled(torch, lambda x: linear(x))(x).sum().backward()
    assert linear.weight.grad.tolist() == [[2] * 4] * 2 and "needs gradients" in rows()[-1].reason
    compiled(torch, lambda x: torch.nn.functional.dropout(x) + 1)(x)
    assert "random" in rows()[-1].reason


def test_a_wrong_kernel_is_all_that_is_left_and_a_slower_region_is_not_used(torch, monkeypatch):
    from tilewright.pytorch import judging
    from tilewright.pytorch.aten.operators import OPERATORS

    def model(x):
        return x.sin().cos().tanh().exp()

    monkeypatch.setitem(OPERATORS, "tanh", OPERATORS["sigmoid"])
    agree(torch, compiled(torch, model), model, torch.randn(9))
    assert replaced() == ["sin+cos", "exp"]
    assert [(row.name, row.reason[:13]) for row in rows() if row.reason] == [
        ("tanh (tanh)", "it differs by")
    ]
    monkeypatch.setattr(judging, "_SLOWEST_KEPT_RATIO", 0)
    agree(torch, compiled(torch, lambda x: x.erf()), torch.erf, torch.randn(9))
    assert rows()[-1].reason == "it is slower"


def test_a_budget_tunes_the_first_shape_and_the_range_after_it_is_adapted(torch, monkeypatch):
    monkeypatch.setattr("tuner.lookup._TRUST", float("inf"))
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.ReLU())
    fast = compiled(torch, model, seconds=1)
    for size in (16, 17, 18, 19, 18, 17):
        agree(torch, fast, model, torch.randn(size, 32))
    assert [row.match for row in rows()] == ["exact", "nearest"]


def test_a_server_gives_the_kernels_and_gets_a_job_for_the_misses(torch):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 3))
    with Daemon("serve", "--port", 0, "--no-runner") as server, tw.Client(server.address) as client:
        agree(
            torch,
            compiled(torch, model, server=server.address, tune_on_miss=True),
            model,
            torch.randn(4, 8),
        )
        (job,) = client.jobs()
        assert [row["count"] for row in client.summary(job)["rows"]] == [2, 1]


def test_kept_code_is_used_until_the_server_has_another_schedule(torch, monkeypatch):
    from tilewright.pytorch import compiling

    compiles, compile_regions = [], compiling.compile_regions
    monkeypatch.setattr(
        compiling, "compile_regions", lambda *a: compiles.append(1) or compile_regions(*a)
    )
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    with Daemon("serve", "--port", 0, "--no-runner") as server:
        for _ in range(2):
            torch.compiler.reset()
            agree(torch, compiled(torch, model, server=server.address), model, x)
        assert len(compiles) == 1
    torch.compiler.reset()  # now that the server is away, it has none
    agree(torch, compiled(torch, model, server=server.address), model, x)
    assert len(compiles) == 2


def test_a_bad_option_is_named(torch):
    with pytest.raises(Exception, match="did you mean seconds"):
        compiled(torch, torch.nn.ReLU(), second=1)(torch.ones(2))
