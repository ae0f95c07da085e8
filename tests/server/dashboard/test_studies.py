import csv
import json
import sys

import pytest
from playwright.sync_api import expect

from db.studies import Studies
from tests.processes import run
from tests.server.dashboard.acting import HOSTILE, download, fact

pytestmark = pytest.mark.slow

PROGRAM = f"""
import sys
tile, idle = map(int, sys.argv[1:3])
print("seconds:", 1e-3 * tile) if tile < 64 else sys.exit({HOSTILE!r})
"""


def test_a_study_shows_its_progress_its_effects_and_its_failures(
    url, served, page, shoot, tmp_path
):
    study = {
        "name": HOSTILE,
        "parameters": {"TILE": [4, 8, 16, 64], "IDLE": [-1, 1], "TEXT": [HOSTILE]},
        "run": [sys.executable, "-IS", "-c", PROGRAM, "{TILE}", "{IDLE}", "{TEXT}"],
        "metric": "seconds: (.*)",
        "repeats": 1,
    }
    (file := tmp_path / "study.json").write_text(json.dumps(study))
    done = json.loads(run("study", "run", file, "--server", url, "--trials", 20, "--json").stdout)
    assert (done["trials"], done["failures"], done["ending"]) == (8, 2, "exhausted")

    page.goto(f"{url}/#studies")
    expect(page.get_by_role("link", name=HOSTILE)).to_be_visible()
    shoot("studies")
    page.get_by_role("link", name=HOSTILE).click()
    expect(fact(page, "Best setting")).to_contain_text("TILE=4")
    expect(page.get_by_role("img", name="Latency of each trial")).to_contain_text("best: 4 ms")
    expect(page.get_by_role("list", name="Importance").locator("li").first).to_contain_text("TILE")
    expect(page.get_by_role("list", name="Effect of TILE")).to_contain_text("2 trials, 2 failed")
    expect(page.get_by_text(f"run: exit status 1\n{HOSTILE}").first).to_be_visible()
    shoot("study")
    rows = list(csv.DictReader(download(page, "Download CSV")[1].splitlines(keepends=True)))
    assert {(row["IDLE"], row["TEXT"]) for row in rows} == {(n, f"'{HOSTILE}") for n in ("-1", "1")}

    Studies(served).add(done["key"], done["device"], {"TILE": 2, "IDLE": 1, "TEXT": ""}, 2e-3)
    expect(fact(page, "Best latency")).to_have_text("2 ms")
