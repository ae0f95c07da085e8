import numpy as np
import pytest

from benchmarks import arena
from benchmarks.cases import Case, select_cases
from tensor_ir.workload import Workload
from tests.building import matmul


def test_the_suite_has_its_groups():
    assert [
        len(select_cases(words)) for words in ([], ["contractions"], ["gemm_64", "softmax"])
    ] == [18, 10, 2]


@pytest.mark.slow
def test_a_contest_gives_every_contender_every_round(db_path):
    case = Case("small", Workload.parse(matmul(9, 8, 7)), {"form": "matmul"})
    with arena.Arena(["tilewright", "numpy"], 1) as opened:
        rounds = opened.contest(case, str(db_path), 2)
    assert {name: len(latencies) for name, latencies in rounds.items()} == {
        "tilewright": 2,
        "numpy": 2,
    }
    with pytest.raises(AssertionError, match="numpy and tilewright differ"):
        arena._require_agreement(case, {"tilewright": np.ones(3), "numpy": np.zeros(3)})


def test_a_peer_that_is_off_is_reported_if_another_confirms_the_result(capsys):
    case = Case("small", Workload.parse(matmul(9, 8, 7)), {"form": "matmul"})
    results = {"tilewright": np.ones(3), "numpy": np.ones(3), "sloppy": np.full(3, 1.03)}
    arena._require_agreement(case, results)
    assert capsys.readouterr().err == "small: sloppy and tilewright differ by 0.03\n"


def test_speedup_pairs_rounds():
    assert arena.speedup([1, 10, 2], [2, 20, 1]) == 2
