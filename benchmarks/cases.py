"""The workloads to benchmark, each with what a library needs to know to compute the same."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensor_ir.errors import InputError, alternatives
from tensor_ir.workload import Workload
from tilewright_runtime.cpu.loader import Array

SUITE = Path(__file__).with_name("suite.json")
PROGRAMS = SUITE.with_name("programs.json")  # ones that no library has a kernel for


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    peer: Mapping[str, Any]  # "form" names the libraries' code; the rest are its parameters
    group: str = ""

    def inputs(self) -> dict[str, Array]:
        """The same values in every process."""
        rng = np.random.default_rng(0)
        return {
            t.name: rng.standard_normal(t.shape).astype(t.array_dtype) for t in self.workload.inputs
        }

    def new_output(self) -> Array:
        (tensor,) = self.workload.outputs
        return np.zeros(tensor.shape, tensor.array_dtype)


def read_cases(path: Path) -> list[Case]:
    """A JSON list. An entry is a named op, or has `name`, `workload` and `peer` as in the suite."""
    cases = []
    for entry in json.loads(path.read_bytes()):
        if "workload" in entry:
            workload = Workload.parse({"name": entry["name"]} | entry["workload"])
            cases.append(Case(workload.name, workload, entry["peer"], entry.get("group", "")))
        else:
            workload = Workload.parse(entry)
            cases.append(Case(workload.name, workload, {"form": entry.get("op", "")} | entry))
    return cases


def select_cases(words: Sequence[str]) -> list[Case]:
    """Each word is a file, or a workload or group of the suite. No words mean the whole suite."""
    suite = read_cases(SUITE)
    cases = [] if words else list(suite)
    suite += read_cases(PROGRAMS)
    for word in words:
        named = [case for case in suite if word in (case.name, case.group)]
        if not named and not Path(word).is_file():
            known = dict.fromkeys(label for case in suite for label in (case.group, case.name))
            raise InputError(f"{word} is no file, workload or group; {alternatives(word, known)}")
        cases += named or read_cases(Path(word))
    return cases


def conv_geometry(peer: Mapping[str, Any]) -> tuple[list[int], list[int], list[int]]:
    """Two strides, two dilations, and the pads at top, left, bottom and right."""

    def repeated(key: str, default: int, count: int) -> list[int]:
        values = [int(value) for value in np.ravel(peer.get(key, default))]
        return values * (count // len(values))

    return repeated("stride", 1, 2), repeated("dilation", 1, 2), repeated("pad", 0, 4)
