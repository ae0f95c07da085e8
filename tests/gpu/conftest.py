from tests.gpu.fixtures import cupy, nvrtc, stand_in  # noqa: F401
