"""Gets the compilation of a captured graph, from the cache or from the compiler."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from tensor_ir.errors import TargetError
from tilewright import code_cache
from tilewright.pytorch import background, cache, judging
from tilewright.pytorch.aliasing import remove_private_updates
from tilewright.pytorch.constants import detach_fills, mark_weights
from tilewright.pytorch.devices import device_of, made_current, target_of
from tilewright.pytorch.options import Options
from tilewright.pytorch.program import Compilation
from tilewright.pytorch.report import Row


class Request:
    """A request is a captured graph, which it readies for compiling, and the arguments of one call."""

    def __init__(
        self, graph: Any, samples: Sequence[Any], options: Options, may_tune: bool
    ) -> None:
        remove_private_updates(graph)
        detach_fills(graph)
        mark_weights(graph, samples)
        self._graph, self._samples, self._options = graph, samples, options
        self._tunes = may_tune and (options.seconds or 0) > 0
        self._digest, self._device = cache.graph_digest(graph), device_of(samples)
        self._threads = options.threads or torch.get_num_threads()
        self.may_be_forked = background.IS_POSSIBLE and self._device.type == "cpu"

    def cached(self) -> Compilation | None:
        """Gives what the cache has, if that is ready for use as it is."""
        with suppress(TargetError):
            target = target_of(self._device, self._threads)
            found = cache.read(cache.path_for(self._digest, target, self._options))
            if found and not (found.slower or found.served):
                return found
        return None

    def compilation(self) -> Compilation:
        """Takes the graph's regions from the cache, or else compiles them and puts them there."""
        if background.is_building():
            torch.set_num_threads(1)
        try:
            with (
                torch.no_grad(),
                torch.autocast(self._device.type, enabled=False),
                made_current(self._device),
            ):
                return self._compilation()
        except TargetError as error:
            return refused(error)

    def _compilation(self) -> Compilation:
        graph, samples, options, tunes = self._graph, self._samples, self._options, self._tunes
        target = target_of(self._device, self._threads)
        path = cache.path_for(self._digest, target, options)
        found = None if tunes else cache.read(path)
        if found and found.slower:
            kept = len(found.regions)
            found = judging.timed_again(found, graph, samples, options.precision)
            if len(found.regions) > kept:
                code_cache.write(path, found)
        if found and not found.served:
            return found
        from tilewright.pytorch import compiling  # here, since it takes long to import

        if not (found and compiling.is_still_served(found, options, target)):
            found = compiling.compile_regions(graph, samples, self._device, target, options, tunes)
            if found.is_checked:  # or a warm-up on `torch.empty` would slow all later processes
                code_cache.write(
                    cache.path_for(self._digest, target, options) if tunes else path, found
                )
        if options.tune_on_miss:
            compiling.queue_misses(found, options, target)
        return found


def refused(error: Exception) -> Compilation:
    """Gives the compilation that leaves a whole graph to PyTorch."""
    return Compilation([], [], [Row("the whole graph", str(error).strip().rpartition("\n")[2])])
