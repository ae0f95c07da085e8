"""Measures on other machines. Dask only carries orders to the same measurer that a laptop uses.

- On the tuning side, `site` keeps track of the cluster's workers, and `measurer` spreads a run's
  candidates over them.
- On the measuring side, `worker` stays in the cluster, and its `station` carries out the orders.
- `scheduler` is the process that both connect to. `joining` is how they do so, and `certificates`
  secures the connections.
"""

import importlib.util

from tensor_ir.errors import InputError

if not all(map(importlib.util.find_spec, ("distributed", "cryptography"))):
    raise InputError("a cluster needs Dask: pip install 'tilewright[cluster]'")
