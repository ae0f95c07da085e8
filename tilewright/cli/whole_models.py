"""What `compile` and `run` do."""

import io
import json
import re
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensor_ir.byte_sizes import format_bytes
from tilewright.cli.output import write_folder
from tilewright.units import format_seconds
from tilewright_runtime.errors import InputError, shown
from tilewright_runtime.model import Model, load
from tilewright_runtime.model.feeds import plain_feed

_TIMED_RUNS = 5


def compile_file(file: Path, output: Path | None, as_json: bool, **options: Any) -> None:
    """Compiles a model with the options of `compile_model`, and saves it."""
    from tilewright.models import compile_model

    output = output or Path(file.stem + ".tw")
    if not output.parent.is_dir() or output.is_dir():
        cause = "it is a folder" if output.is_dir() else "its folder does not exist"
        raise InputError(f"cannot write {output}: {cause}")
    if output.exists() and file.exists() and output.samefile(file):
        raise InputError(f"--output {output} would replace the model's own file")
    model = compile_model(file, **options)
    model.save(output)
    size_bytes = output.stat().st_size
    if as_json:
        print(json.dumps({"file": str(output), "bytes": size_bytes, **_signature(model)}, indent=2))
    else:
        print(f"Saved {output} ({format_bytes(size_bytes)}): {model!r}")


def run_file(
    file: Path, inputs: Sequence[str], folder: Path | None, with_profile: bool, as_json: bool
) -> None:
    """Runs a saved model, writes its outputs if asked to, and says how long a run takes."""
    model = load(file)
    if folder and not inputs and model.inputs:
        raise InputError("--output needs the model's inputs, like --input x=x.npy")
    feed = _read_inputs(inputs) if inputs else plain_feed(model)
    if not inputs and model.inputs:
        print("No --input was given, so the model runs on made-up values.", file=sys.stderr)
    outputs = model.run(feed)
    document = {"latency_s": _latency_s(model, feed), **_signature(model)}
    if folder:
        names = _file_names([tensor.name for tensor in model.outputs])
        write_folder(dict(zip(names, map(_as_npy, outputs), strict=True)), folder)
        for described, name in zip(document["outputs"], names, strict=True):
            described["file"] = str(folder / name)
    profile = model.profile(feed) if with_profile else None
    if as_json:
        print(json.dumps(document | ({"profile": profile.to_json()} if profile else {}), indent=2))
        return
    print(
        profile
        or f"{model.name}: {format_seconds(document['latency_s'])} on {model.threads} thread(s)"
    )
    for described in document["outputs"]:
        written = f" in {described['file']}" if folder else ""
        print(f"{described['name']}: {described['dtype']}{described['shape']}{written}")


def _signature(model: Model) -> dict[str, Any]:
    return {
        role: [{"name": t.name, "dtype": t.dtype, "shape": list(t.shape)} for t in tensors]
        for role, tensors in (("inputs", model.inputs), ("outputs", model.outputs))
    }


def _latency_s(model: Model, feed: dict[str, Any]) -> float:
    def once_s() -> float:
        started = time.perf_counter()
        model.run(feed)
        return time.perf_counter() - started

    return statistics.median(once_s() for _ in range(_TIMED_RUNS))


def _read_inputs(words: Sequence[str]) -> dict[str, Any]:
    """Reads the arrays that `--input NAME=FILE` names."""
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
