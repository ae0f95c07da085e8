"""Our top-level packages have common names, so a user's own `db.py` can hide one."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_LIBRARY_PACKAGES = (
    "tensor_ir",
    "model_graph",
    "search_space",
    "codegen",
    "cost_model",
    "measure",
    "db",
    "tuner",
)


def refuse_shadowed_packages(names: Iterable[str] = _LIBRARY_PACKAGES) -> None:
    """Looks without importing, so that the offending file is never run."""
    for name in names:
        if name in sys.modules:
            origin = getattr(sys.modules[name], "__file__", None)
        else:
            origin = getattr(importlib.util.find_spec(name), "origin", None)
        if origin and Path(origin).resolve() != _ROOT / name / "__init__.py":
            raise ImportError(
                f"{origin} hides Tilewright's own package {name!r}; rename it, or keep its folder "
                f"off the module path by running Python with -P",
                name=name,
                path=origin,
            )
