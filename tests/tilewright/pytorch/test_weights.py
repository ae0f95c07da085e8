"""Packed weights are those of the calling module, as they are now, and are packed only when they change."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw

pytestmark = pytest.mark.slow

SMALL, LARGE = 8, 300  # on either side of the size up to which weights are compared


def require_fresh(torch, counts, fast, model, packings):
    x, runs, before = torch.ones(2, model.in_features), counts.runs, counts.packings
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert (counts.runs - runs, counts.packings - before) == (2, packings)


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_change_to_one_element_is_noticed_however_it_is_made(torch, counts, mode, size):
    with getattr(torch, mode)():
        model = torch.nn.Linear(size, size)
        fast, weight, arrays = torch.compile(model, backend="tilewright"), model.weight, []
        early_view = weight.data[-3]
        fast(torch.ones(2, size))
        require_fresh(torch, counts, fast, model, packings=0)
        for change in (
            lambda: weight[-1, 3].add_(1),
            lambda: weight.data[-2, 3].add_(1),
            lambda: early_view[3].add_(1),
            lambda: model.load_state_dict({"weight": weight.roll(1, 0)}, strict=False),
            lambda: setattr(weight, "data", weight.data * 2),
            lambda: np.from_dlpack(weight.detach())[-1, 2:3].fill(3),
            lambda: arrays.append(weight.detach().numpy()) or arrays[0][-1, 4:5].fill(4),
            lambda: arrays[0][-1, 5:6].fill(5),
        ):
            change()
            require_fresh(torch, counts, fast, model, packings=1)


def test_weights_in_numpys_memory_or_in_a_mapped_file_are_followed(torch, counts, tmp_path):
    model, array = torch.nn.Linear(LARGE, LARGE), np.ones((LARGE, LARGE), np.float32)
    torch.save(model.weight.data, tmp_path / "weight")
    np.save(tmp_path / "shared.npy", array)
    shared, other = (np.load(tmp_path / "shared.npy", mmap_mode="r+") for _ in range(2))
    mapped = torch.load(tmp_path / "weight", mmap=True)
    fast = torch.compile(model, backend="tilewright")
    fast(torch.ones(2, LARGE))
    for data, writer in ((array, array), (mapped, mapped.numpy()), (shared, other)):
        model.weight.data = torch.as_tensor(data)
        require_fresh(torch, counts, fast, model, packings=1)
        for value in (5, 6):
            writer[-7, 9] = value
            require_fresh(torch, counts, fast, model, packings=1)


def test_weights_are_still_watched_when_pytorch_skips_its_guards_on_modules(torch, counts):
    model = torch.nn.Linear(LARGE, LARGE)
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    fast = torch.compile(model, backend="tilewright", options=options)
    fast(torch.ones(2, LARGE))
    require_fresh(torch, counts, fast, model, packings=0)
    model.weight.data[-1, 7] = 9
    require_fresh(torch, counts, fast, model, packings=1)


def test_two_graphs_both_notice_a_write_to_a_weight_that_they_share(torch, counts):
    model = torch.nn.Linear(LARGE, LARGE)
    calls = [torch.compile(f, backend="tilewright") for f in (model, lambda x: model(x) * 1)]
    for fast in calls:
        fast(torch.ones(2, LARGE))
    model.weight.data[-1, 7] = 9
    for packings in (1, 0):
        for fast in calls:
            require_fresh(torch, counts, fast, model, packings)


def test_modules_that_share_a_graph_keep_their_own_weights_in_any_thread(torch, counts):
    models, x = [torch.nn.Linear(LARGE, LARGE) for _ in range(3)], torch.ones(2, LARGE)
    calls = [torch.compile(model, backend="tilewright") for model in models]
    expected = [call(x) for call in calls]
    packings = counts.packings

    @torch.no_grad()
    def serve(number):
        return all(torch.allclose(calls[number](x), expected[number], atol=1e-4) for _ in range(50))

    for model, result in zip(models, expected, strict=True):
        torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(serve, range(3)))
    assert counts.packings == packings and counts.runs > 100


def test_weights_that_change_before_every_call_are_not_packed_until_they_rest(torch, counts):
    model, x = torch.nn.Linear(SMALL, SMALL), torch.ones(2, SMALL)
    fast = torch.compile(model, backend="tilewright")
    fast(x)
    packings = counts.packings
    for _ in range(10):
        model.bias.add_(1)
        torch.testing.assert_close(fast(x), model(x))
    assert counts.packings - packings == 3
    require_fresh(torch, counts, fast, model, packings=1)


def test_what_follows_from_weights_is_computed_once_and_again_after_a_change(torch, counts):
    conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(64, 64, 3))
    positions = torch.nn.Parameter(torch.randn(1, 64, 100))

    def model(x):
        return conv(x) + torch.nn.functional.interpolate(positions.sort()[0], 8, mode="linear")

    fast, x = torch.compile(model, backend="tilewright"), torch.randn(1, 64, 10)
    fast(x)
    assert [row.reason for row in tw.torch_reports()[0].rows] == [None]
    for changed in (None, positions, conv.parametrizations.weight.original1):
        packings = counts.packings
        if changed is not None:
            changed.data[0, 3].add_(1)
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
        assert counts.packings - packings == (changed is not None)


def test_a_weight_that_several_layers_read_is_held_once(torch, counts, monkeypatch):
    from tuner.models.blueprint import Blueprint

    sizes, make = [], Blueprint.model
    monkeypatch.setattr(
        Blueprint, "model", lambda b, e: sizes.append(b.weights_bytes) or make(b, e)
    )
    linear = torch.nn.Linear(256, 256)
    fast = torch.compile(lambda x: linear(linear(linear(x))), backend="tilewright")
    fast(torch.ones(64, 256))
    assert linear.weight.nbytes < sizes[-1] < 1.2 * linear.weight.nbytes


def test_a_replaced_weight_and_its_packed_copy_are_freed(torch):
    from tilewright.pytorch.weights import Bindings

    class Packed:
        pass

    bindings, weight = Bindings(), torch.nn.Parameter(torch.ones(LARGE, LARGE))
    packed = weakref.ref(bindings.model_for([weight], lambda _: Packed()))
    assert packed()
    del weight
    assert packed() is None
