"""`Model`, the interface of a compiled model, and all of it that is the same on any hardware."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from tilewright_runtime.arguments import shape_of
from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.errors import ArgumentError, alternatives, shown
from tilewright_runtime.gpu.arrays import Library
from tilewright_runtime.integers import integer_in_range
from tilewright_runtime.model.files import Contents, FilePath, write_file
from tilewright_runtime.model.manifest import Accuracy, Manifest, Step
from tilewright_runtime.model.profiling import LayerTime, Profile
from tilewright_runtime.sizes import Dim, Point
from tilewright_runtime.tensors import Tensor

_USUAL_PROFILE_RUNS = 9  # enough for a median to ignore a few disturbed ones
_MOST_PROFILE_RUNS = 10_000


class Model(ABC):
    """A model is a whole network, compiled for one kind of processor or GPU.

        (scores,) = model.run({"image": image})

    `inputs` and `outputs` give the name, shape and dtype of each, and `dims` the range of each size
    that a run chooses. Several threads may run one model at once, and share its weights.
    """

    runtime: ClassVar[str]  # the name by which a saved model asks for this class
    threads: int  # of the host
    hardware: str  # what it runs on, in words

    def __init__(self, manifest: Manifest, weights_bytes: int) -> None:
        self._manifest, self._weights_bytes = manifest, weights_bytes
        self.name = manifest.name
        self.inputs: tuple[Tensor, ...] = manifest.inputs
        self.outputs: tuple[Tensor, ...] = tuple(output.tensor for output in manifest.outputs)
        self.dims: dict[str, Dim] = {dim.name: dim for dim in manifest.sizing.dims}
        self._input_names = dict.fromkeys(tensor.name for tensor in self.inputs)

    @classmethod
    @abstractmethod
    def restored(cls, contents: Contents, what: str) -> "Model":
        """Loads what `save` wrote, or raises TargetError about `what` if it cannot run here."""

    @property
    def manifest(self) -> Manifest:
        """The model's steps, and where each of their tensors lies."""
        return self._manifest

    @property
    def accuracy(self) -> Accuracy | None:
        """What a lower precision has cost it, or None if it has its file's own. It is saved with it."""
        return self._manifest.accuracy

    @accuracy.setter
    def accuracy(self, measured: Accuracy) -> None:
        self._manifest = replace(self._manifest, accuracy=measured)

    @property
    def weights_bytes(self) -> int:
        """The size of the weights, in the form in which the kernels read them."""
        return self._weights_bytes

    @property
    def arena_bytes(self) -> int:
        """The memory that a run needs, beside its inputs and outputs."""
        return self._manifest.arena_bytes

    @abstractmethod
    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """Computes the outputs, as new arrays in the model's order. `feed` has each input by name."""

    @abstractmethod
    def run_at(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        library: Library | None = None,
        sizes: Sequence[int] = (),
    ) -> None:
        """Runs on a framework's own tensors, given by their addresses, which nothing checks.

        Each must be contiguous, with the shape and dtype that the model declares. They are on the
        host, unless the `library` that has them on a GPU model's device is given. `sizes` has a valid
        value for each of the `dims`.
        """

    @abstractmethod
    def trace(self, feed: Mapping[str, Any]) -> Iterator[list[Array]]:
        """Runs one layer at a time, and yields copies of its outputs as its kernel laid them out."""

    def profile(self, feed: Mapping[str, Any], runs: int = _USUAL_PROFILE_RUNS) -> Profile:
        """Times each layer inside whole runs of the model, after one run that warms it up."""
        runs = integer_in_range("runs", runs, 1, _MOST_PROFILE_RUNS, ArgumentError)
        layers_s, wholes_s = self._timed_runs(feed, runs)
        medians_s = np.median(layers_s, axis=0).tolist()
        total_s, point = sum(medians_s), self.sizes_of(feed)
        layers = tuple(
            LayerTime(
                replace(step, work=step.work.at(point)),
                median_s,
                median_s / total_s if total_s else 0.0,
            )
            for step, median_s in zip(self._manifest.steps, medians_s, strict=True)
        )
        latency_s = float(np.median(wholes_s))
        return Profile(self.name, self.threads, self.hardware, runs, latency_s, layers)

    def sizes_of(self, feed: Mapping[str, Any]) -> Point:
        """Gives the value of each dim in a feed. Raises ArgumentError if its shapes are not valid."""
        if not self.dims:
            return {}
        shapes = list(map(shape_of, self.inputs, self._in_order(feed)))
        return self._manifest.sizing.point_of(self.inputs, shapes)

    def save(self, path: FilePath) -> None:
        """Writes the model to one file, which `load` reads. A failure leaves an older file as it was."""
        write_file(path, self._contents())

    def __repr__(self) -> str:
        def listed(tensors: Sequence[Tensor]) -> str:
            return ", ".join(f"{t.name}: {t.dtype}{list(t.shape)}" for t in tensors)

        ranges = "".join(f", {dim}" for dim in self.dims.values())
        return f"<Model {self.name} ({listed(self.inputs)}) -> ({listed(self.outputs)}){ranges}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Model cannot be pickled or copied; save it, and load that file")

    @abstractmethod
    def _timed_runs(self, feed: Mapping[str, Any], runs: int) -> tuple[Array, Array]:
        """Gives the seconds of each layer, in a row for each run, and those of each whole run."""

    @abstractmethod
    def _contents(self) -> Contents:
        """Gives all that its file has to hold."""

    def _in_order(self, feed: Mapping[str, Any]) -> list[Any]:
        """Gives the feed's values in the order of the inputs, or says what is wrong with its names."""
        names = self._input_names
        if not isinstance(feed, Mapping):
            raise ArgumentError(
                f"a model takes a dict from the names of its inputs ({', '.join(names)}) to "
                f"arrays, not a {type(feed).__name__}"
            )
        for name in feed:
            if name not in names:
                raise ArgumentError(
                    f"the model has no input {shown(name)}; {alternatives(name, names)}"
                )
        if missing := [name for name in names if name not in feed]:
            raise ArgumentError(f"missing input(s): {', '.join(missing)}")
        return [feed[name] for name in names]


def index_error(step: Step) -> ArgumentError:
    """Gives the error for a step that met an index which was out of range."""
    return ArgumentError(
        f"an index was out of range in layer {step.name}; check the values of the inputs that it "
        f"takes its indices from"
    )


def empty_array(tensor: Tensor) -> Array:
    """Allocates a tensor on the host."""
    return np.empty(tensor.shape, tensor.array_dtype)
