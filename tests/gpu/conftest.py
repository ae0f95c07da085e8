from tests.gpu.fixtures import cupy, nvrtc, stand_in, torch_device  # noqa: F401
