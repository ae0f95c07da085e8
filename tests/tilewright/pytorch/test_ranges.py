"""Symbolic shapes become ranges that grow, and only a model's first call waits for the compiler."""

import os
import time

import pytest

import tilewright as tw
from tests.marks import slow_after

pytestmark = pytest.mark.slow


def compiled(torch, model, dynamic=True, **options):
    return torch.compile(model, backend="tilewright", dynamic=dynamic, options=options)


def is_ours(torch, counts, fast, model, *inputs):
    """Checks a call against eager, and says whether it ran a kernel."""
    runs = counts.runs
    torch.testing.assert_close(fast(*inputs), model(*inputs), check_stride=True)
    return counts.runs > runs


def left():
    return {row.name: row.reason for r in tw.torch_reports() for row in r.rows if row.reason}


def functions(torch):
    """Each takes a tensor of the shape [b, t, 8]."""
    table, attend = torch.randn(64, 8), torch.nn.functional.scaled_dot_product_attention
    conv = torch.nn.Conv1d(8, 4, 3, stride=2, padding=1)
    return [
        lambda x: attend(*[x.unflatten(2, (2, 4)).transpose(1, 2)] * 3, is_causal=True),
        lambda x: (x + table[: x.shape[1]])[:, -1].tanh(),
        lambda x: x * (torch.arange(x.shape[1]) + x.shape[0])[:, None],
        lambda x: torch.cat([x, x.new_ones(x.shape[0], 2, 8), x[:, 1:]], 1).softmax(1),
        lambda x: (x.flatten(0, 1) @ table.T).mean(0) / x.shape[1],
        lambda x: (x @ x.mT).masked_fill(torch.ones(x.shape[1], x.shape[1]).triu(1) > 0, 0),
        lambda x: conv(x.transpose(1, 2)).relu(),
        lambda x: (x.exp().sort(1).values[:, ::2] + 1, x.shape[1] + 1),
        lambda x: x.sin().roll(1, 1).flip(1).cumsum(1),
        lambda x: x.tanh() * x.shape[1] ** -0.5,
        lambda x: torch.nn.functional.interpolate(x.mT.tanh(), scale_factor=2),
        lambda x: x.var(1) + x.amax(1) + torch.full((x.shape[0], 1), x.shape[1]),
    ]


@pytest.mark.parametrize("number", slow_after(2, range(12)))
def test_a_function_means_what_eager_does_at_every_size(torch, counts, number):
    function = functions(torch)[number]
    fast = compiled(torch, function)
    for b, t in ((3, 9), (2, 5), (4, 30), (3, 17)):
        x = torch.randn(b, t, 8)
        fast(x)
        tw.torch_reports()
        assert is_ours(torch, counts, fast, function, x)


def test_one_compile_serves_a_range_and_a_wider_one_is_built_while_eager_serves(torch, counts):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    fast = compiled(torch, model)
    fast(torch.randn(20, 8))
    lookups, packings = counts.lookups, counts.packings
    assert all(is_ours(torch, counts, fast, model, torch.randn(n, 8)) for n in range(2, 513, 17))
    assert (len(tw.torch_reports()), counts.packings) == (1, packings)
    assert not is_ours(torch, counts, fast, model, torch.randn(513, 8))
    assert len(tw.torch_reports()) == 2 and not left()
    assert all(is_ours(torch, counts, fast, model, torch.randn(n, 8)) for n in (2, 513, 2048))
    assert counts.lookups == lookups  # none in this process


def test_no_later_call_waits_and_a_build_that_dies_leaves_the_graph_to_pytorch(
    torch, counts, monkeypatch, tmp_path
):
    from tilewright.pytorch import compiling

    def die_when_told(*_):
        while not (tmp_path / "die").exists():
            time.sleep(0.01)
        os._exit(1)

    model = torch.nn.Linear(8, 8)
    fast = compiled(torch, model, dynamic=None)
    fast(torch.randn(3, 8))
    monkeypatch.setattr(compiling, "compile_regions", die_when_told)
    assert not any(is_ours(torch, counts, fast, model, torch.randn(n, 8)) for n in range(4, 9))
    (tmp_path / "die").touch()
    assert left() == {"the whole graph": "the process that compiled it ended early"}
    assert not is_ours(torch, counts, fast, model, torch.randn(9, 8))


def test_many_caches_share_one_dim_until_their_lengths_differ(torch, counts):
    def step(caches, new):
        return [torch.cat([cache, new.tanh()]) for cache in caches]

    fast, new = compiled(torch, step, dynamic=None), torch.randn(1, 4)
    for lengths in ([2] * 12, [3] * 12, [3] * 11 + [7]):
        caches = [torch.randn(n, 4) for n in lengths]
        is_ours(torch, counts, fast, step, caches, new)
        tw.torch_reports()
        assert is_ours(torch, counts, fast, step, caches, new)
    assert is_ours(torch, counts, fast, step, [torch.randn(9, 4) for _ in range(12)], new)


def test_a_cache_that_is_written_in_place_is_the_callers_own(torch, counts):
    def step(cache, x, place):
        cache[place : place + x.shape[0]] = x.tanh()
        return cache[: place + x.shape[0]].softmax(0).square().sum(0)

    fast, ours, theirs = compiled(torch, step), torch.zeros(40, 6), torch.zeros(40, 6)
    for place, x in zip((2, 5, 9), map(torch.randn, [(3, 6), (4, 6), (2, 6)]), strict=True):
        torch.testing.assert_close((fast(ours, x, place), ours), (step(theirs, x, place), theirs))
    assert counts.runs > 2 and len(tw.torch_reports()) == 1


def test_shapes_that_no_range_stands_for_never_push_each_other_out(torch, counts):
    def model(x):
        return x.tanh() * x.shape[0] ** -0.5

    fast = compiled(torch, model, max_shapes=2)
    for size in (3, 4, 5) * 4:
        is_ours(torch, counts, fast, model, torch.randn(size))
        reports = tw.torch_reports()
    assert [report.shapes for report in reports] == [[(3,)], [(4,)]]
    for _ in range(9):
        fast(torch.randn(5))
    tw.torch_reports()
    assert is_ours(torch, counts, fast, model, torch.randn(5))


def test_the_weights_that_were_packed_for_the_first_shape_are_let_go(torch, counts):
    import gc

    from tilewright_runtime.model.cpu import CpuModel

    def models():
        gc.collect()
        return sum(type(each) is CpuModel for each in gc.get_objects())

    before, fast = models(), compiled(torch, torch.nn.Linear(8, 8), dynamic=None)
    for size in (3, 4, 5, 900, 901):
        fast(torch.randn(size, 8))
        tw.torch_reports()
    assert models() == before + 1


def test_a_float_is_fixed_until_it_changes(torch, counts):
    def model(x, steady, changing):
        return (x.tanh() * steady).exp() * changing

    fast = compiled(torch, model)
    assert is_ours(torch, counts, fast, model, torch.randn(5), 0.5, 2.0) and not left()
    for number in range(12):
        is_ours(torch, counts, fast, model, torch.randn(6 + number), 0.5, 3.0 + number)
        assert len(tw.torch_reports()) == 2
    assert is_ours(torch, counts, fast, model, torch.randn(5), 0.5, 0.25)
    is_ours(torch, counts, fast, model, torch.randn(5), 0.75, 2.0)
