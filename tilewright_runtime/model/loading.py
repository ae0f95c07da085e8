"""Loads a saved model with the runtime that its file names."""

from tilewright_runtime.cpu.residency import release_llvm_code
from tilewright_runtime.errors import InputError, shown
from tilewright_runtime.model.cpu import CpuModel
from tilewright_runtime.model.files import FilePath, read_file
from tilewright_runtime.model.gpu import GpuModel
from tilewright_runtime.model.running import Model

_MODELS: dict[str, type[Model]] = {model.runtime: model for model in (CpuModel, GpuModel)}


def load(path: FilePath) -> Model:
    """Loads a model that `Model.save` wrote. Its weights are mapped from the file, or go to the GPU.

    The file holds machine code, so load only one that you would trust as a shared library. Raises
    InputError if it is damaged, is from a newer release, or needs another processor or GPU.
    """
    release_llvm_code()
    contents = read_file(path)
    if contents.runtime not in _MODELS:
        raise InputError(
            f"{path} is from a newer release: it needs the runtime {shown(contents.runtime)}; "
            f"upgrade Tilewright, or compile the model again"
        )
    return _MODELS[contents.runtime].restored(contents, str(path))
