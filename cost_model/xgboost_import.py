"""Imports XGBoost late, since exact lookups do not need it, and lightly where that harms nobody."""

import importlib
import sys
from typing import Any

_is_own_process = False


def claim_process() -> None:
    """Declares that this process runs only Tilewright, so that XGBoost may be imported lightly.

    XGBoost imports scikit-learn if it can, which takes a second, for wrappers that we do not use.
    Hiding it would break those wrappers for a caller, so only our own processes do.
    """
    global _is_own_process
    _is_own_process = True


def import_xgboost() -> Any:
    """Gives the `xgboost` module. A claimed process hides scikit-learn from it while it loads."""
    if not _is_own_process or "xgboost" in sys.modules or "sklearn" in sys.modules:
        return importlib.import_module("xgboost")
    modules: dict[str, Any] = sys.modules
    modules["sklearn"] = None  # which makes importing it fail
    try:
        return importlib.import_module("xgboost")
    finally:
        del modules["sklearn"]
