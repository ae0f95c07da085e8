"""A compiled region, and how a call of its graph runs it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from tensor_ir.errors import ArgumentError
from tilewright.pytorch.capture import layout_of
from tilewright.pytorch.constants import elements
from tilewright.pytorch.devices import library_of, made_current
from tilewright.pytorch.eager import POINT, Eager, Tensors
from tilewright.pytorch.weights import Bindings
from tilewright_runtime.caching import cached_property
from tilewright_runtime.model import Model
from tuner.models.blueprint import Blueprint


class CompiledRegion(NamedTuple):
    """A compiled region is plain data, which refers to its graph's nodes by their names."""

    blueprint: Blueprint
    inputs: list[str]
    weights: list[str]
    # Winograd's transforms would carry an infinity or NaN to outputs that do not depend on it.
    needs_finite: bool


class RegionStep:
    """A RegionStep runs one compiled model in place of a region's nodes."""

    def __init__(self, compiled: CompiledRegion, nodes: Mapping[str, Any]) -> None:
        """`nodes` has the graph's nodes by their names."""
        self._compiled, self._nodes, manifest = compiled, nodes, compiled.blueprint.manifest
        self._weights = [nodes[name] for name in compiled.weights]
        self.inputs = [nodes[name] for name in compiled.inputs]
        self.outputs = [nodes[output.tensor.name] for output in manifest.outputs]
        self._read, self._sizing = (
            [nodes[tensor.name] for tensor in manifest.inputs],
            manifest.sizing,
        )
        given = list(map(layout_of, self.outputs))
        # How the model reads its inputs, how it writes its outputs, and how eager gives those.
        kinds = [layout_of(node).dense() for node in self._read], [y.dense() for y in given], given
        # A model has many tensors and few layouts, which each call works out for its sizes.
        self._layouts = list(dict.fromkeys(itertools.chain(*kinds)))
        self._layout_numbers = [list(map(self._layouts.index, kind)) for kind in kinds]
        self._device = given[0].device
        self._library = library_of(self._device)
        self._bindings = Bindings()

    def run(self, tensors: Tensors) -> None:
        """Adds the region's outputs to `tensors`. Where the model cannot give eager's, PyTorch does."""
        try:
            results = self.compiled_results(tensors)
        except ArgumentError:  # an index is out of range, and the error must be eager's own
            results = None
        tensors.update(zip(self.outputs, results or self.eager_results(tensors), strict=True))

    def compiled_results(self, tensors: Tensors) -> list[Any] | None:
        """Runs the model. Gives None if it cannot take this call, or if it may have spread a NaN."""
        point = tensors[POINT]
        if not self._sizing.allows(point) or (model := self.model_for(tensors)) is None:
            return None
        layouts = [layout.at(point) for layout in self._layouts] if point else self._layouts
        read, written, given = (map(layouts.__getitem__, own) for own in self._layout_numbers)
        inputs = [layout.imposed_on(tensors[x]) for layout, x in zip(read, self._read, strict=True)]
        results = [layout.empty() for layout in written]
        sources = [tensor.const_data_ptr() for tensor in inputs]
        sizes = [point[name] for name in model.dims]
        model.run_at(sources, [tensor.data_ptr() for tensor in results], self._library, sizes)
        if self._compiled.needs_finite and not all(map(_is_finite, inputs + results)):
            return None
        return [layout.imposed_on(y) for layout, y in zip(given, results, strict=True)]

    def eager_results(self, tensors: Tensors) -> list[Any]:
        """Gives the outputs as PyTorch's own operators compute them."""
        return self._eager.run(tensors)

    def model_for(self, tensors: Tensors) -> Model | None:
        """Gives the model with this call's weights, which are packed if they are new or have changed."""
        return self._bindings.model_for(list(map(tensors.__getitem__, self._weights)), self._packed)

    @cached_property
    def _eager(self) -> Eager:
        return Eager({*self.inputs, *self._weights}, self.outputs)

    def _packed(self, weights: Sequence[Any]) -> Model:
        given = dict(zip(self._weights, weights, strict=True))
        with (
            torch.no_grad(),
            torch.autocast(self._device.type, enabled=False),
            made_current(self._device),
        ):
            return self._compiled.blueprint.model(partial(elements, self._nodes, given))


def _is_finite(tensor: Any) -> bool:
    return not tensor.is_floating_point() or math.isfinite(tensor.sum())
