"""The stand-in is only worth something while it looks like CuPy."""

import inspect
from types import SimpleNamespace

import pytest

from tests.gpu.fixtures import load_stand_in


def names_of(ours, theirs, path):
    for name, value in vars(ours).items():
        if not name.startswith("_"):
            assert hasattr(theirs, name), f"{path}.{name}"
            yield f"{path}.{name}"
            if isinstance(value, SimpleNamespace) or inspect.isclass(value):
                yield from names_of(value, getattr(theirs, name), f"{path}.{name}")
            elif isinstance(value, int):
                assert value == getattr(theirs, name)


def test_every_name_of_the_stand_in_exists_in_cupy():
    cupy, ours = pytest.importorskip("cupy"), load_stand_in()
    top = SimpleNamespace(
        cuda=ours.cuda, ndarray=ours.ndarray, asarray=ours.asarray, empty=ours.empty
    )
    assert "cupy.cuda.driver.launchKernel" in list(names_of(top, cupy, "cupy"))
