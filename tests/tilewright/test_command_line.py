import json
import shlex
import subprocess
import sys

import pytest

import tilewright as tw
from tensor_ir.errors import InputError
from tests.building import matmul
from tests.processes import run
from tilewright.cli.inputs import read_workload

WORDS = ["matmul", "m=40", "n=48", "k=32"]


def test_tune_lookup_and_explain(db_path):
    tuned = run("tune", *WORDS, "--trials", 4)
    assert tuned.returncode == 0
    for expected in ("acc += ", "re-timed median", "NumPy", "4 in ", str(db_path)):
        assert expected in tuned.stdout
    assert "1 trials, best" in tuned.stderr

    again, found = (
        run("tune", *WORDS, "--trials", 1, "--json", "-q"),
        run("lookup", *WORDS, "--json"),
    )
    tuned_again = json.loads(again.stdout)
    assert "search" in tuned_again.pop("breakdown_s")
    del tuned_again["filtered"]
    assert tuned_again == json.loads(found.stdout) and again.stderr == ""
    assert json.loads(found.stdout)["match"] == "exact"
    assert run("lookup", *WORDS, "--format", "llvm").stdout == tw.lookup(matmul(40, 48, 32)).export(
        "llvm"
    )

    explained = run("explain", *WORDS).stdout
    for expected in ("122,880 operations", "(measured)", "arithmetic allows", "limited by"):
        assert expected in explained
    assert "tw_run:" in run("explain", *WORDS, "--show", "assembly").stdout


@pytest.mark.slow
def test_a_printed_target_serves_lookups_elsewhere(tmp_path):
    (tmp_path / "arm.json").write_text(run("target", "cpu:neon", "--threads", 3, "--json").stdout)
    answer = json.loads(run("explain", *WORDS, "--target", tmp_path / "arm.json", "--json").stdout)
    assert (answer["match"], answer["latency_s"], answer["roofline"]) == ("predicted", None, None)
    assert (answer["target"]["architecture"], answer["target"]["threads"]) == ("aarch64", 3)


@pytest.mark.slow
def test_doctor(db_path):
    healthy = run("doctor", "--json")
    assert healthy.returncode == 0 and all(
        check["ok"] for check in json.loads(healthy.stdout)["checks"]
    )
    db_path.write_text("not a database at all")
    sick = run("doctor")
    assert sick.returncode == 1 and "FAILED" in sick.stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["tune", "matmul", "m=0", "n=1", "k=1"], "m must be from 1"),
        (["tune", "matmul", "m=400000", "n=400000", "k=2"], "bytes of memory"),
        (["tune", *WORDS, "--seconds", "-1"], "seconds must be above 0"),
        (["tune", *WORDS, "--db", __file__], "is not a Tilewright database"),
        (["lookup", *WORDS, "--format", "pdf"], "unknown export format"),
        (["lookup", "missing.json"], "cannot read missing.json"),
        (["serve", "--host", "0.0.0.0"], "takes tokens"),
    ],
)
def test_bad_input_is_one_message_and_status_2(words, cause):
    result = run(*words)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert cause in result.stderr


def test_parameters():
    conv = {
        "op": "conv2d",
        "c": 2,
        "h": 9,
        "w": 9,
        "k": 3,
        "r": 3,
        "s": 3,
        "stride": [2, 1],
        "bias": True,
    }
    words = shlex.split("conv2d c=2 h=9 w=9.0 k=3 r=3 s=3 stride=2,1 bias=True name=7")
    assert (read_workload(words).key, read_workload(words).name) == (
        tw.Workload.parse(conv).key,
        "7",
    )
    einsum = read_workload(["einsum", "equation=ik,kj->ij", "sizes=i:40,j:48,k:32"])
    assert einsum.key == read_workload(WORDS).key
    for words, cause in [
        (["matmul", "512"], "expected name=value"),
        (["matmul", "m=1", "m=2"], "given twice"),
        (["matmull"], "did you mean"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_workload(words)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "work.json"
    path.write_text(json.dumps([matmul(40, 48, 7)], indent=1), encoding, newline="\r\n")
    assert read_workload([str(path), "k=32"]).key == read_workload(WORDS).key


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b'{"op": "matmul",\n}', "line"),
        (b'{"name": "caf\xe9"}', "save the file as UTF-8"),
        (b'{"m": 1, "m": 2}', "gives 'm' twice"),
        (b"[" * 100_000, "nests too deeply"),
        (b"[{}, {}]", "lists 2 workloads"),
        (b"3", "an object with an op or a program"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, content, cause):
    (tmp_path / "work.json").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_workload([str(tmp_path / "work.json")])


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_help_loads_nothing_heavy():
    loaded = python(
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); sys.argv[1:] = ['--help']\n"
        "from tilewright.cli.main import main; main()"
    ).stdout.split()
    assert "Usage:" in loaded and not {
        "numpy",
        "llvmlite",
        "sqlalchemy",
        "fastapi",
        "xgboost",
    } & set(loaded)


def test_the_commands_and_measuring_children_leave_slow_imports_until_they_are_needed():
    loaded = python(
        "import sys, tilewright.cli.commands, measure.building, measure.running; print(*sys.modules)"
    ).stdout.split()
    assert "measure.reference.bounded" in loaded
    assert not {"ml_dtypes", "onnx", "scipy", "torch", "xgboost"} & set(loaded)


@pytest.mark.slow
def test_a_users_own_db_py_is_named_and_does_not_reach_the_children(tmp_path):
    (tmp_path / "db.py").write_text("raise SystemExit('this must not run')")
    (tmp_path / "measure.py").write_text("raise SystemExit('this must not run')")
    assert (
        f"{tmp_path / 'measure.py'} hides"
        in python("import tilewright as tw; tw.tune", cwd=tmp_path).stderr
    )
    assert run("tune", *WORDS, "--trials", 1, cwd=tmp_path).returncode == 0
