"""Works out from a study's trials what each parameter does to the latency, and how much it matters.

A search tries good values together, so the mean latency at a value also reflects the values that
came with it. The logarithm of the latency is therefore fitted as a sum of one term for each
parameter. A value's *effect* is its term as a factor, relative to the parameter's best value. A
parameter's *importance* is its term's share of the variance. Interactions and noise are the rest.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from db.studies import Result

_MOST_GROUPS = 12  # a parameter with more values has its neighbouring values grouped
_LARGEST_LOG = 700  # of a factor that a float can hold
_ROUNDS = 30  # of fitting each term to what the others leave


def shown_value(value: object) -> str:
    """Writes a parameter's value as a person would type it."""
    return str(value) if type(value) in (str, int) else json.dumps(value)


def effects(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Gives each parameter's importance and the effect of its values, the most important first.

    The parameters are those of the latest trial, and trials with others are left out.
    """
    names = results[-1].config.keys() if results else ()
    results = [result for result in results if result.config.keys() == names]
    ran = np.array([result.latency_s is not None for result in results])
    if not ran.any():
        return []
    logs = np.log([result.latency_s for result in results if result.latency_s is not None])
    grouped = [_grouped([result.config[name] for result in results]) for name in names]
    terms, residue = _fit([(codes[ran], len(labels)) for labels, codes in grouped], logs)
    variances = [term[codes[ran]].var() for term, (_, codes) in zip(terms, grouped, strict=True)]
    total = sum(variances) + residue.var()
    found = [
        {"name": name, "importance": variance / total if total else 0.0}
        | {"values": _values(labels, codes, ran, term)}
        for name, (labels, codes), term, variance in zip(
            names, grouped, terms, variances, strict=True
        )
    ]
    return sorted(found, key=lambda parameter: -parameter["importance"])


def _grouped(values: list[Any]) -> tuple[list[str], NDArray[np.intp]]:
    """Gives the labels of a parameter's groups of values, and each trial's group."""
    texts = [*map(shown_value, values)]
    distinct = dict(zip(texts, values, strict=True))
    are_numbers = all(isinstance(value, int | float) for value in distinct.values())
    ordered = sorted(distinct, key=distinct.__getitem__) if are_numbers else sorted(distinct)
    groups = np.array_split(np.array(ordered, object), min(len(ordered), _MOST_GROUPS))
    number = {text: n for n, group in enumerate(groups) for text in group}
    labels = [group[0] if len(group) == 1 else f"{group[0]} to {group[-1]}" for group in groups]
    return labels, np.array([number[text] for text in texts])


def _fit(
    columns: list[tuple[NDArray[np.intp], int]], logs: NDArray[np.float64]
) -> tuple[list[NDArray[np.float64]], NDArray[np.float64]]:
    """Fits one term for each column of group numbers, and gives the terms and what they leave."""
    terms, residue = [np.zeros(size) for _, size in columns], logs - logs.mean()
    for _ in range(_ROUNDS):
        for term, (codes, size) in zip(terms, columns, strict=True):
            residue += term[codes]
            counts = np.maximum(np.bincount(codes, minlength=size), 1)
            term[:] = np.bincount(codes, residue, size) / counts
            residue -= term[codes]
    return terms, residue


def _values(
    labels: list[str], codes: NDArray[np.intp], ran: NDArray[np.bool_], term: NDArray[np.float64]
) -> list[dict[str, Any]]:
    tried, timed = (np.bincount(own, minlength=len(labels)) for own in (codes, codes[ran]))
    factors = np.exp(np.minimum(term - term[timed > 0].min(), _LARGEST_LOG))
    return [
        {"value": label, "trials": int(tried[n]), "failures": int(tried[n] - timed[n])}
        | {"factor": float(factors[n]) if timed[n] else None}
        for n, label in enumerate(labels)
    ]
