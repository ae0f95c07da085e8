"""`torch.compile` on a GPU: a real one if TILEWRIGHT_TEST_GPU is set, and else the stand-in."""

import pytest

import tilewright as tw
from tests.gpu.fixtures import ON_HARDWARE, TORCH_STREAM
from tests.gpu.test_models import plain_answer
from tuner.models import building

pytestmark = pytest.mark.slow


def test_a_region_is_one_cuda_graph_that_follows_its_weights(cupy, torch_device, monkeypatch):
    import torch

    from tilewright.pytorch import devices, judging

    monkeypatch.setattr(building, "lookup", plain_answer)
    monkeypatch.setattr(judging, "_SLOWEST_KEPT_RATIO", float("inf"))
    if not ON_HARDWARE:
        monkeypatch.setattr(devices, "_is_gpu", lambda device: True)
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
    nn = torch.nn
    layers = nn.Embedding(10, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)
    model, ids = (
        nn.Sequential(*layers).eval().to(torch_device),
        torch.arange(6, device=torch_device),
    )
    for _ in range(2):  # the second time it comes from the cache
        torch.compiler.reset()
        fast = torch.compile(model, backend="tilewright")
        with torch.no_grad():
            fast(ids)
            assert [row.reason for row in tw.torch_reports()[-1].rows] == [None]
            for changed in (model[1].bias, model[2].running_mean):
                changed.data.add_(0.5)
                launches = 0 if ON_HARDWARE else len(cupy.graph_launches)
                torch.testing.assert_close(fast(ids), model(ids), rtol=1e-4, atol=1e-4)
                assert ON_HARDWARE or cupy.graph_launches[launches:] == [TORCH_STREAM]
        monkeypatch.setattr(building, "lookup", None)
