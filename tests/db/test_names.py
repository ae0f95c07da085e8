"""A result keeps every name that it was asked for under, and a search finds it by each."""

import json

import pytest

from db import transfer
from db.catalog import Catalog
from db.connection import Database
from db.results import Best, Results
from db.search_text import index_texts
from tensor_ir import limits
from tensor_ir.canonical import describe
from tensor_ir.entries import Entry, merged, parse_entries
from tensor_ir.errors import InputError
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.building import matmul
from tests.storing import store
from tuner.spaces import space_for

CONV = {"op": "conv2d", "c": 3, "h": 224, "w": 224, "k": 8, "r": 3, "s": 3}
TYPED = {"program": "Y[i] = scores[i] - 2 * mask[i]", "inputs": {"mask": [8], "scores": [8]}}
RENAMED = {"name": "Größe", "program": "Z[i] = a[i] - 2 * b[i]", "inputs": {"a": [8], "b": [8]}}


def store_as(database, *descriptions):
    (entry,) = merged(parse_entries(descriptions))
    task, results = (
        Task.parse(Entry.parse(entry.as_asked()).workload, "cpu:avx2"),
        Results(database),
    )
    results.register(task)
    results.publish(task, Best(space_for(task.workload.program, task.target).seeds()[0], 1.0), None)
    return task


def found(database, search="", name="", before=None, limit=10):
    return [result.name for result in Catalog(database).latest(before, limit, name, "", search)]


def test_a_search_finds_names_ops_tensors_and_sizes_whatever_their_spelling(database):
    store_as(database, CONV | {"name": "Stem 100%"})
    store_as(database, matmul(24, 8, 8, name="q_proj"), matmul(24, 8, 8, name="k_proj"))
    store_as(database, TYPED, RENAMED)
    queries = {
        "Stem 100%": ["conv2d", " Conv 2D ", "stem100", "224 X 224", "[3, 224]", "K = 8 conv", "%"],
        "q_proj": ["k_proj", "K-PROJ", "matmul 24", "24", "24\N{MULTIPLICATION SIGN}8"],
        "Y": ["GRÖSSE", "gro\u0308ße", "mask scores"],
    }
    for name, own in queries.items():
        assert [found(database, search) for search in own] == [[name]] * len(own)
    assert found(database, "k=80") == found(database, "conv2d proj") == found(database, "\\") == []
    assert (found(database, name="K proj"), found(database, name="224")) == (["q_proj"], [])
    with pytest.raises(InputError, match="13 words; the limit is 12"):
        found(database, " ".join(map(str, range(13))))


def test_a_search_pages_and_forgets(database):
    tasks = [store(database, m, name=f"layer {m}") for m in (8, 9, 10)]
    newest, *_ = Catalog(database).latest(None, 1, search="layer")
    before = newest.measured_at, newest.id
    assert found(database, "layer", before=before, limit=1) == ["layer 9"]
    Catalog(database).forget(tasks[1].key)
    assert found(database, "layer") == ["layer 10", "layer 8"]


def test_each_alias_keeps_its_inputs_in_order_through_an_export(database, tmp_path):
    with Database(tmp_path / "other.db") as other:
        task = store_as(other, TYPED, RENAMED)
        transfer.merge(database, lambda: transfer.records(other))
    catalog = Catalog(database)
    aliases = [catalog.task(task.key, alias.key) for alias in catalog.aliases(task.key)]
    assert [[x.name for x in own.workload.inputs] for own in aliases] == [
        ["mask", "scores"],
        ["a", "b"],
    ]
    assert catalog.task(task.key, "0" * 32) is None and found(database, "größe") == ["Y"]


def test_twins_are_limited_and_must_compute_the_same():
    work = Workload.parse(matmul(2, 2, 2)).to_json()
    entry = {"workload": work, "twins": [{"name": f"n{n}"} for n in range(limits.ALIASES - 1)]}
    (joined,) = merged(parse_entries([entry, work | {"name": "one more"}]))
    assert (joined.weight, len(joined.workload.twins)) == (2, limits.ALIASES - 1)
    with pytest.raises(InputError, match="its twin 'other' computes something else"):
        Entry.parse({"workload": work, "twins": [{"name": "other", "workload": TYPED}]})


def test_a_program_with_no_op_is_found_by_the_op_that_it_resembles():
    pool = {"op": "max_pool2d", "c": 2, "h": 8, "w": 8, "r": 2, "s": 2}
    grouped = CONV | {"c": 4, "groups": 2, "pad": 1}
    for work, words in ((grouped, "conv2d"), (matmul(2, 3, 4), "matmul"), (pool, "maxpool2d")):
        workload = Workload.parse(work)
        alias = "layer", "", json.dumps(workload.to_json())
        assert index_texts(describe(workload.program), [alias])["names"] == f" layer {words} "
