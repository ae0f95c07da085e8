"""The one command for all figures, with stand-ins for the benchmarks that it starts."""

import importlib.util
import json
import subprocess

import pytest

from benchmarks import headline


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs three parts, of which those in `failing` fail, and gives the modules that were started."""

    def started_by(*failing):
        started = []

        def start(arguments, stdout, **_):
            started.append(
                module := arguments[arguments.index("-m") + 1].removeprefix("benchmarks.")
            )
            stdout.write(f"| {module} |".encode())
            if module in failing:
                raise subprocess.CalledProcessError(1, arguments)
            if module == "libraries":
                (tmp_path / "suite.json").write_text(json.dumps([{"name": "a$^", "speedup": 1.5}]))

        monkeypatch.setattr(headline.subprocess, "run", start)
        words = [tmp_path, "--output", tmp_path, "--only", "suite", "loops", "service"]
        monkeypatch.setattr("sys.argv", ["headline", *map(str, words)])
        headline.main()
        return started

    return started_by


def test_a_second_run_measures_only_what_failed(run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run("polybench")
    assert "tries them again: loops" in capsys.readouterr().err
    assert "polybench" not in (tmp_path / headline.REPORT).read_text()
    assert run() == ["polybench"]
    report = (tmp_path / headline.REPORT).read_text()
    assert all(
        text in report for text in ("| libraries |", "| polybench |", "| service |", "(suite.png)")
    )
    assert (tmp_path / "suite.png").read_bytes()[1:4] == b"PNG"


def test_figures_from_two_machines_are_not_mixed(run, tmp_path, capsys):
    (tmp_path / "machine.json").write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        run()
    assert "figures from another machine" in capsys.readouterr().err


def test_every_command_names_a_benchmark():
    modules = {command.split()[0] for part in headline.PARTS.values() for command in part.commands}
    assert [name for name in modules if not importlib.util.find_spec(f"benchmarks.{name}")] == []
