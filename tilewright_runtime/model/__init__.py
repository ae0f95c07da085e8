"""Runs, saves and loads a whole compiled model. `tuner.models.linking` makes one.

running    `Model` and `load`; start here
manifest   the description of a model: its inputs, its outputs and its steps
profiling  where the time of a run goes
feeds      made-up inputs, for timing
files      the saved format, and the checks that a file is whole
processor  the check that this machine can run a model's code
"""

from tilewright_runtime.model.profiling import Profile
from tilewright_runtime.model.running import Model, load

__all__ = ["Model", "Profile", "load"]
