"""Times contenders against each other: each in its own process, taking turns."""

import importlib
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from benchmarks.cases import Case
from measure.child import Child
from measure.lock import machine_lock
from measure.timing import race, seconds_for
from tilewright_runtime.cpu.loader import Array

_TURN_S = 0.1
_AGREEMENT = 2e-3  # of the largest value; only there to prove that all compute the same thing


class ContenderService:
    def prepare(self, contender: str, case: Case, threads: int, source: str) -> Array | None:
        """Picks the library's fastest variant, and gives its result; None if it has none."""
        module = importlib.import_module(
            f"benchmarks.contenders.with_{contender.partition('@')[0]}"
        )
        calls = list(module.variants(case, threads, source))
        if not calls:
            return None
        for call in calls:
            call()
        medians = [statistics.median(rounds) for rounds in race(calls, 0.5)]
        self._call = calls[medians.index(min(medians))]
        result = np.array(self._call())
        _wait_until_idle()
        return result

    def turn(self) -> float:
        """The median latency, after a warm-up that lets sleeping threads and caches settle."""
        warm_s = min(seconds_for(self._call) for _ in range(2))
        if warm_s < _TURN_S:
            race([self._call], _TURN_S / 4)
        (latencies,) = race([self._call], _TURN_S)
        _wait_until_idle()
        return statistics.median(latencies)


def _wait_until_idle() -> None:
    """Thread pools spin for a while after a call, which must not happen on another's turn."""
    for _ in range(300):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


class Arena(AbstractContextManager["Arena"]):
    def __init__(self, contenders: Sequence[str], threads: int) -> None:
        """A contender is the name of a module, with `@label` after it if it takes part twice."""
        counts = [f"{pool}_NUM_THREADS" for pool in ("OMP", "MKL", "OPENBLAS", "HL", "TVM")]
        # Without these, glibc returns large blocks to the system, and peers that allocate pay for it.
        environment = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "1073741824"}
        environment |= dict.fromkeys(counts, str(threads))
        self._threads = threads
        self._children = {
            name: Child(f"{__name__}:ContenderService", environment) for name in contenders
        }

    def __exit__(self, *_: object) -> None:
        for child in self._children.values():
            child.stop()

    def prepare(self, case: Case, source: str | Mapping[str, str]) -> list[str]:
        """Gives the contenders that can compute the case, having checked that they agree.

        `source` is where tuned kernels are found: one place for all, or one for each contender.
        """
        sources = dict.fromkeys(self._children, source) if isinstance(source, str) else source
        results = {
            name: child.request("prepare", name, case, self._threads, sources[name], timeout_s=600)
            for name, child in self._children.items()
        }
        results = {name: result for name, result in results.items() if result is not None}
        _require_agreement(case, results)
        return list(results)

    def turn(self, contender: str) -> float:
        return float(self._children[contender].request("turn", timeout_s=600))

    def contest(
        self, case: Case, source: str | Mapping[str, str], rounds: int
    ) -> dict[str, list[float]]:
        """Each contender's latency in each round."""
        with machine_lock():
            names = self.prepare(case, source)
            latencies: dict[str, list[float]] = {name: [] for name in names}
            for number in range(rounds):
                first = number % len(names)
                for name in names[first:] + names[:first]:
                    latencies[name].append(self.turn(name))
        return latencies


def _require_agreement(case: Case, results: Mapping[str, Array]) -> None:
    """Raises unless another contender confirms the first one's result.

    One that is further off, as a long sum without partial sums is, is reported and races all the same.
    """
    (first, expected), *others = results.items()
    errors = {name: _error(found, expected) for name, found in others}
    far = [
        f"{case.name}: {name} and {first} differ by {error:.2g}"
        for name, error in errors.items()
        if not error <= _AGREEMENT
    ]
    if far and len(far) == len(others):
        raise AssertionError("; ".join(far))
    for line in far:
        print(line, file=sys.stderr)


def _error(found: Array, expected: Array) -> float:
    if found.shape != expected.shape:
        return math.inf
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def alternate(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Times long calls in turns, each once the threads of the last have come to rest."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    with machine_lock():
        for name in [*calls] * rounds:
            _wait_until_idle()
            times[name].append(seconds_for(calls[name]))
    return times


def alternate_in_bursts(
    calls: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, list[float]]:
    """Times short calls in turns. Each round gives the median of a burst, after a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    with machine_lock():
        for name in [*calls] * rounds:
            _wait_until_idle()
            race([calls[name]], _TURN_S / 4)
            times[name].append(statistics.median(race([calls[name]], _TURN_S)[0]))
    return times


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of the rounds' ratios, in which drift cancels."""
    return statistics.median(slow / fast for fast, slow in zip(ours, theirs, strict=True))
