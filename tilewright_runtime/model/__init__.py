"""Runs, saves and loads a whole compiled model. `tuner.models.linking` makes one.

running    `Model`, with what it does on any hardware; start here
cpu, gpu   how a model runs on each
linker     what loads kernels and packs their weights, with `cpu_linker` and `gpu_linker`
loading    `load`, which picks one of those for a saved model
manifest   the description of a model: its inputs, its outputs and its steps
profiling  where the time of a run goes
feeds      made-up inputs, for timing
files      the saved format, and the checks that a file is whole
processor  the checks that this machine can run a model's code
"""

from tilewright_runtime.model.loading import load
from tilewright_runtime.model.profiling import Profile
from tilewright_runtime.model.running import Model

__all__ = ["Model", "Profile", "load"]
