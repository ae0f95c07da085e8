"""What `compile` and `run` do."""

import io
import json
import re
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tensor_ir.byte_sizes import format_bytes
from tensor_ir.fields import choice
from tilewright.cli.output import write_folder
from tilewright_runtime.errors import InputError, shown
from tilewright_runtime.model import Model, load
from tilewright_runtime.model.feeds import plain_feed
from tilewright_runtime.sizes import written_shape
from tilewright_runtime.tensors import Tensor
from tuner.units import format_seconds

_TIMED_RUNS = 5
_INTERRUPTED_TUNING = (
    "Interrupted. What was tuned so far is stored; "
    "compile without --seconds to save the model with it."
)


def compile_file(
    file: Path, format: str, output: Path | None, as_json: bool, **options: Any
) -> None:
    """Compiles a model with the options of `compile_model`, and saves it as a file or a C library."""
    is_library = choice("model format", format, ("tw", "c"), InputError) == "c"
    output = output or Path(file.stem if is_library else f"{file.stem}.tw")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: its folder does not exist")
    if output.exists() and file.exists() and output.samefile(file):
        raise InputError(f"--output {output} would replace the model's own file")
    try:
        model, size_bytes = (_write_library if is_library else _save)(file, output, options)
    except KeyboardInterrupt:
        print(_INTERRUPTED_TUNING if options["seconds"] else "Interrupted.", file=sys.stderr)
        raise
    if as_json:
        place = {"folder" if is_library else "file": str(output), "bytes": size_bytes}
        print(json.dumps(place | _signature(model), indent=2))
    else:
        print(f"Saved {output} ({format_bytes(size_bytes)}): {model!r}")
        if model.accuracy:
            print(f"In {model.accuracy}")


def _save(file: Path, output: Path, options: Mapping[str, Any]) -> tuple[Model, int]:
    """Compiles a model into one file, and gives it with the file's size in bytes."""
    from tilewright.models import compile_model

    if output.is_dir():
        raise InputError(f"cannot write {output}: it is a folder")
    model = compile_model(file, **options)
    model.save(output)
    return model, output.stat().st_size


def _write_library(file: Path, folder: Path, options: Mapping[str, Any]) -> tuple[Model, int]:
    """Compiles a model into a C library, and gives it with the bytes of the library's files."""
    from codegen.exports import formats_for
    from tilewright.models import compile_onnx
    from tilewright.storage import find_target
    from tuner.models.exporting import c_library_files

    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write a library to {folder}: it is not a folder")
    target = find_target(options["target"], options["threads"], options["db"])
    if "c" not in formats_for(target.kind):
        raise InputError("--format c is for CPU targets; for this one, leave --format out")
    compiled = compile_onnx(file, **options)
    write_folder(files := c_library_files(compiled, file.stem), folder)
    return compiled.model, sum(map(len, files.values()))


def run_file(
    file: Path, inputs: Sequence[str], folder: Path | None, with_profile: bool, as_json: bool
) -> None:
    """Runs a saved model, writes its outputs if asked to, and says how long a run takes."""
    model = load(file)
    if folder and not inputs and model.inputs:
        raise InputError("--output needs the model's inputs, like --input x=x.npy")
    feed = read_inputs(inputs) if inputs else plain_feed(model)
    if not inputs and model.inputs:
        print("No --input was given, so the model runs on made-up values.", file=sys.stderr)
    outputs = model.run(feed)
    document = {"latency_s": _latency_s(model, feed), **_signature(model)}
    for described, output in zip(document["outputs"], outputs, strict=True):
        described["shape"] = list(output.shape)
    if folder:
        names = _file_names([tensor.name for tensor in model.outputs])
        write_folder(dict(zip(names, map(_as_npy, outputs), strict=True)), folder)
        for described, name in zip(document["outputs"], names, strict=True):
            described["file"] = str(folder / name)
    profile = model.profile(feed) if with_profile else None
    if as_json:
        print(json.dumps(document | ({"profile": profile.to_json()} if profile else {}), indent=2))
        return
    print(profile or f"{model.name}: {format_seconds(document['latency_s'])} on {model.hardware}")
    for described in document["outputs"]:
        written = f" in {described['file']}" if folder else ""
        print(f"{described['name']}: {described['dtype']}{described['shape']}{written}")


def _signature(model: Model) -> dict[str, Any]:
    def described(tensor: Tensor) -> dict[str, Any]:
        return {"name": tensor.name, "dtype": tensor.dtype, "shape": written_shape(tensor.shape)}

    sides = {
        "inputs": list(map(described, model.inputs)),
        "outputs": list(map(described, model.outputs)),
    }
    ranges = {name: [first, last] for name, first, last in model.dims.values()}
    optional = {"dims": ranges, "accuracy": model.accuracy and asdict(model.accuracy)}
    return sides | {key: value for key, value in optional.items() if value}


def _latency_s(model: Model, feed: dict[str, Any]) -> float:
    def once_s() -> float:
        started = time.perf_counter()
        model.run(feed)
        return time.perf_counter() - started

    return statistics.median(once_s() for _ in range(_TIMED_RUNS))


def read_inputs(words: Sequence[str]) -> dict[str, Any]:
    """Reads the arrays that words like `NAME=FILE` name."""
    feed = {}
    for word in words:
        name, _, path = word.partition("=")
        if not (name and path):
            raise InputError(f"an input is a name and a file, like x=x.npy, not {shown(word)}")
        if name in feed:
            raise InputError(f"input {shown(name)} is given twice")
        try:
            feed[name] = np.lib.format.open_memmap(Path(path).expanduser(), mode="r")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise InputError(f"{path} is not a whole .npy file of numbers: {error}") from None
    return feed


def _file_names(names: Sequence[str]) -> list[str]:
    """Gives each output a file name that stays inside the folder, and is numbered if two would clash."""
    stems = [
        re.sub(r"[^\w-]+", "_", name, flags=re.ASCII).strip("_")[:100] or "output" for name in names
    ]
    if len({stem.lower() for stem in stems}) < len(stems):
        stems = [f"{number}_{stem}" for number, stem in enumerate(stems)]
    return [f"{stem}.npy" for stem in stems]


def _as_npy(array: Any) -> bytes:
    np.save(content := io.BytesIO(), array)
    return content.getvalue()
