import importlib.util
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from codegen.cuda.compiler import build_gpu, cuda_source
from measure.gpu.building import GpuBuildService, planned
from measure.gpu.measurer import GpuMeasurer
from tensor_ir.targets.host_gpu import host_gpu

ON_HARDWARE = bool(os.environ.get("TILEWRIGHT_TEST_GPU"))  # docs/gpu.md gives the command
STAND_IN = Path(__file__).with_name("stand_in")
TORCH_STREAM = 77  # the handle of PyTorch's current stream, beside the stand-in


def with_text(binary, plan):
    """The stand-in loads CUDA text. NVRTC still runs, for its figures."""
    return replace(binary, code=cuda_source(plan).text.encode())


class TextBuildService(GpuBuildService):
    def build(self, program, schedule, target, known):
        built = super().build(program, schedule, target, known)
        plan = planned(program, schedule, target)
        return built._replace(binary=built.binary and with_text(built.binary, plan))


def load_stand_in():
    spec = importlib.util.spec_from_file_location("cupy", STAND_IN / "cupy.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def nvrtc():
    """It exists for Linux only, where the dev extra installs it."""
    if not os.environ.get("CI"):
        pytest.importorskip("cuda.bindings.nvrtc")


@pytest.fixture
def stand_in(monkeypatch):
    """The emulating CuPy, in this process and its children."""
    monkeypatch.setitem(sys.modules, "cupy", module := load_stand_in())
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
    monkeypatch.setattr(GpuMeasurer, "build_service", f"{__name__}:TextBuildService")
    for user in ("tuner.backends.cuda", "tuner.backends.cuda.kernel"):
        monkeypatch.setattr(f"{user}.build_gpu", lambda plan: with_text(build_gpu(plan), plan))
    monkeypatch.setattr(
        "tuner.models.building.usable_cores", lambda: 1
    )  # a child would give cubins
    host_gpu.cache_clear()
    yield module
    host_gpu.cache_clear()


@pytest.fixture
def torch_device(cupy, monkeypatch):
    """Where to put PyTorch's tensors. The stand-in's device memory is the host's."""
    torch = pytest.importorskip("torch")
    if ON_HARDWARE:
        return "cuda"
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda _: TORCH_STREAM, raising=False
    )
    return "cpu"


@pytest.fixture
def cupy(request):
    """The real one on a GPU if that is asked for, else the stand-in."""
    return importlib.import_module("cupy") if ON_HARDWARE else request.getfixturevalue("stand_in")
