"""Measuring on other machines. Dask only carries orders to the same measurer that a laptop uses."""

import importlib.util

from tensor_ir.errors import InputError

if not all(map(importlib.util.find_spec, ("distributed", "cryptography"))):
    raise InputError("a cluster needs Dask: pip install 'tilewright[cluster]'")
