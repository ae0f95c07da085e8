"""Runs one parser's fuzzer on atheris, under a cap on each input's time and on memory.

A fault is any exception other than TilewrightError, or an input that passes a cap. The run goes on
after a fault, saves one input for each place that failed, and then ends with exit status 1. All
times are CPU times, so a run under `nice` on a busy machine does as much as one on a quiet machine.
"""

import argparse
import hashlib
import importlib
import os
import pkgutil
import random
import signal
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import atheris
import platformdirs

# The packages whose coverage guides the search.
_INSTRUMENTED = ["tensor_ir", "model_graph", "search_space", "tuner"]
_NOT_PARSERS = ("__main__", "mutations")
_DEFAULT_MAX_BYTES = 4096


class InputTimeout(BaseException):
    """An input has used up its time. It is no Exception, so that no parser can swallow it."""


class Campaign:
    """Feeds inputs to one parser, keeps its faults, and ends the process when the time is spent."""

    def __init__(self, parser: ModuleType, options: argparse.Namespace, faults: Path) -> None:
        self._parser, self._options, self._faults = parser, options, faults
        self._started_s = time.process_time()
        self._executions = self._accepted = 0
        self._slowest_s = 0.0
        self._failed_places: set[str] = set()

    def run_one(self, data: bytes) -> None:
        from tensor_ir.errors import TilewrightError  # imported late, to be instrumented

        before_s = time.process_time()
        if before_s - self._started_s >= self._options.seconds:
            self.finish()
        self._executions += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, self._options.input_seconds)
            try:
                self._parser.check(data)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            self._accepted += 1
        except TilewrightError:
            pass
        except (Exception, InputTimeout) as error:
            self._keep_fault(data, error)
        self._slowest_s = max(self._slowest_s, time.process_time() - before_s)

    def mutate(self, data: bytes, max_bytes: int, seed: int) -> bytes:
        """Half of the changes are the parser's own, and half are libFuzzer's."""
        rng = random.Random(seed)
        if hasattr(self._parser, "mutate") and rng.random() < 0.5:
            return bytes(self._parser.mutate(data, rng)[:max_bytes])
        return bytes(atheris.Mutate(data, max_bytes))

    def finish(self) -> NoReturn:
        print(
            f"{self._options.name}: {self._executions:,} executions ({self._accepted:,} accepted) in "
            f"{time.process_time() - self._started_s:.0f} s of CPU time; "
            f"the slowest took {self._slowest_s:.2f} s; {len(self._failed_places)} faults",
            flush=True,
        )
        os._exit(1 if self._failed_places else 0)  # libFuzzer's loop never returns

    def _keep_fault(self, data: bytes, error: BaseException) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
        if isinstance(error, InputTimeout):  # it strikes anywhere, so each such input is kept
            place = f"time-out {len(self._failed_places)}"
        if place not in self._failed_places:
            self._failed_places.add(place)
            path = self._faults / _file_name(data)
            path.write_bytes(data)
            print(f"FAULT: {place}; the input is in {path}", flush=True)
            traceback.print_exception(error, limit=-12)


def main() -> None:
    options = _options()
    with atheris.instrument_imports(include=_INSTRUMENTED):
        parser = importlib.import_module(f"fuzz.{options.name}")
        seeds = parser.seeds()
    corpus, faults = (options.folder / options.name / part for part in ("corpus", "faults"))
    for folder in (corpus, faults):
        folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (corpus / _file_name(seed)).write_bytes(seed)
    flags = [
        f"-max_len={getattr(parser, 'MAX_BYTES', _DEFAULT_MAX_BYTES)}",
        f"-rss_limit_mb={options.memory_mib}",
        f"-artifact_prefix={faults}/",
        f"-seed={options.seed}",
        "-report_slow_units=1000000",  # libFuzzer would judge by the wall clock
        "-verbosity=0",
    ]
    if words := getattr(parser, "WORDS", None):
        dictionary = corpus.with_name("dictionary.txt")
        dictionary.write_text("".join(f'"{_escaped(word)}"\n' for word in words))
        flags.append(f"-dict={dictionary}")
    signal.signal(signal.SIGPROF, _time_out)
    campaign = Campaign(parser, options, faults)
    atheris.Setup(
        [sys.argv[0], *flags, str(corpus)], campaign.run_one, custom_mutator=campaign.mutate
    )
    atheris.Fuzz()


def _options() -> argparse.Namespace:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("name", choices=[m.name for m in modules if m.name not in _NOT_PARSERS])
    parser.add_argument("--seconds", type=float, default=600, help="CPU time of the whole run")
    parser.add_argument("--input-seconds", type=float, default=20, help="CPU time of one input")
    parser.add_argument("--memory-mib", type=int, default=2048, help="resident memory")
    parser.add_argument("--seed", type=int, default=0, help="0 draws one")
    parser.add_argument(
        "--folder",
        type=Path,
        default=platformdirs.user_cache_path("tilewright-fuzz"),
        help="keeps each parser's corpus and faults between runs",
    )
    return parser.parse_args()


def _time_out(*_: object) -> NoReturn:
    raise InputTimeout


def _file_name(data: bytes) -> str:
    """The name that libFuzzer gives an input, so that none is stored twice."""
    return hashlib.sha1(data).hexdigest()


def _escaped(word: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in word.encode())


if __name__ == "__main__":
    main()
