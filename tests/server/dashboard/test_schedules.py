import json
import re
import shlex
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

import tilewright as tw
from db.results import Best, Results
from tensor_ir.task import Task
from tensor_ir.trial import Roofline
from tests.processes import run
from tests.server.dashboard.acting import HOSTILE, download, fact, press, problem_beside
from tests.storing import store
from tuner.lookup import lookup

pytestmark = pytest.mark.slow

CONVOLUTION = {"op": "conv2d", "c": 64, "h": 56, "w": 56, "k": 64, "r": 3, "s": 3, "pad": 1}


def stored_prediction(database, workload, target, latency_s):
    """Stores a lookup's schedule with a made-up latency."""
    task, results = Task.parse(workload, target), Results(database)
    results.register(task)
    results.publish(task, Best(lookup(task, None).schedule, latency_s), None)
    results.set_roofline(task.target, Roofline(2e11, 2e10))
    return task


def test_a_download_has_the_names_that_were_typed_and_runs_as_the_page_says(url, page, tmp_path):
    first = {"name": "plain", "program": "Z[i] = a[i] - 2 * b[i]", "inputs": {"a": [8], "b": [8]}}
    typed = {"program": "Y[i] = scores[i] - 2 * mask[i]", "inputs": {"mask": [8], "scores": [8]}}
    with tw.Client(url) as client:
        client.wait(client.submit(first, trials=1))
        job = client.wait(client.submit(typed | {"name": HOSTILE}, trials=1))
    page.goto(f"{url}/#jobs/{job['id']}")
    page.get_by_role("link", name=HOSTILE).click()
    expect(fact(page, "Inputs")).to_have_text("mask: float32[8], scores: float32[8]")
    expect(page.get_by_role("heading", level=1)).to_have_text(HOSTILE)
    expect(page.get_by_text("Y[i] = scores[i] - (2 * mask[i])")).to_be_visible()

    press(page, "c")
    name, source = download(page, "Download")
    (tmp_path / name).write_text(source)
    main = page.get_by_role("group", name="main.c").text_content()
    main = re.sub("// Fill.*", "in_mask[3] = 1, in_scores[3] = 10;", main)
    (tmp_path / "main.c").write_text(re.sub("// Use.*", "return out_Y[3];", main))
    command = page.get_by_role("group", name="Command").text_content()
    subprocess.run(shlex.split(command), cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "main").returncode == 8

    variables = {"mask": np.full(8, 1, np.float32), "scores": np.full(8, 10, np.float32)}
    exec(page.get_by_role("group", name="Python").text_content(), variables)
    assert variables["kernel"].match == "exact" and variables["Y"][3] == 8

    press(page, "tvm")
    assert download(page, "Download")[0] == "tw_img_src_x_onerror_alert_1.py"
    page.get_by_role("link", name="plain").click()
    expect(fact(page, "Inputs")).to_have_text("a: float32[8], b: float32[8]")


def test_the_page_says_what_explain_says_and_its_figures_agree(url, served, page, shoot):
    task = stored_prediction(served, CONVOLUTION | {"name": "stage 2"}, "cpu:avx2", 878e-6)
    words = [json.dumps(CONVOLUTION), "--target", "cpu:avx2", "--db", served.location]
    explained = json.loads(run("explain", *words, "--json").stdout)
    page.goto(f"{url}/#schedules/{task.key}")
    expect(fact(page, "Latency")).to_contain_text("263.3 GFLOP/s of the program as written")
    expect(fact(page, "Rewrites")).to_contain_text("16 ULP")
    expect(fact(page, "Checked")).to_contain_text("Yes")
    for topic, sentences in explained["choices"].items():
        expect(fact(page, topic.capitalize())).to_have_text("".join(sentences))
    for row, text in explained["figures"].items():
        expect(fact(page, row.capitalize())).to_have_text(text)
    for notation, meaning in explained["key"].items():
        expect(fact(page, notation)).to_have_text(meaning)
    shoot("schedule")


def test_the_dot_is_at_the_stated_share_of_the_drawn_roof(url, served, page):
    """Its tensors fit in the cache, so the roof of memory, which lies far lower, is not drawn."""
    task = stored_prediction(served, {"op": "softmax", "m": 64, "n": 1000}, "cpu:avx2", 16e-6)
    page.goto(f"{url}/#schedules/{task.key}")
    chart = page.get_by_role("img", name="Roofline")
    share = int(re.search(r"reaches (\d+)%", fact(page, "Roofline").text_content())[1])
    expect(chart).to_contain_text(f"{share}% of the roof")
    roofs = {float(y) for y in chart.locator(".guide").get_attribute("points").split()[1::2]}
    floor = float(chart.locator(".grid").first.get_attribute("d").partition("V")[2])
    dot = float(chart.locator(".mark").get_attribute("cy"))
    assert [100 * (floor - dot) / (floor - roof) for roof in roofs] == [pytest.approx(share, abs=1)]


def test_a_gpu_schedule_is_explained_and_compared(url, served, page, shoot):
    product = {"op": "matmul", "m": 512, "n": 512, "k": 512, "dtype": "float16", "name": "halves"}
    task = stored_prediction(served, product, "cuda:h100", 5e-6)
    stored_prediction(served, product, "cuda:l4", 15e-6)
    page.goto(f"{url}/#schedules/{task.key}")
    expect(fact(page, "Instructions")).to_contain_text("tensor cores")
    expect(fact(page, "Threads")).to_contain_text("blocks of")
    press(page, "cuda")
    name, source = download(page, "Download")
    assert name == "tw_halves.cu" and "__global__" in source
    shoot("gpu")

    page.get_by_role("link", name="Compare with another").click()
    assert page.evaluate("scrollY") == 0
    page.get_by_role("row", name="cuda:l4").get_by_label("Compare halves").check()
    page.get_by_role("button", name="Compare (2").click()
    expect(page.get_by_text("The second takes 3 times as long.")).to_be_visible()
    expect(page.get_by_role("row", name="Latency").first).to_contain_text(re.compile("5 us.*15 us"))
    shoot("comparison")


def test_search_and_paging_work_by_keyboard_and_back_restores_them(url, served, page, shoot):
    for rows in range(100, 130):
        store(served, rows, name=f"Paged {rows}")
    store(served, 100, name="k_proj")
    page.goto(f"{url}/#schedules")
    search, rows = page.get_by_label("Name, op or sizes"), page.locator("tbody tr")
    search.press_sequentially(" K Proj")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("also k_proj")
    search.fill("paged MATMUL")
    expect(rows).to_have_count(25)
    shoot("schedules")
    page.get_by_role("button", name="Older").press("Enter")
    expect(rows).to_have_count(5)
    expect(page.get_by_role("button", name="Older")).to_be_focused()
    for key in ("Shift+Tab",) * 3 + ("Enter",):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", level=1, name="Paged 100")).to_be_focused()
    page.mouse.wheel(0, 300)
    page.wait_for_function("() => scrollY === 300")
    page.go_back()
    expect(search).to_have_value("paged MATMUL")
    expect(rows).to_have_count(5)
    page.go_forward()
    page.wait_for_function("() => scrollY === 300")


def test_a_lookup_gives_its_grade_its_exports_and_a_job(url, page, shoot):
    page.goto(f"{url}/#lookup")
    page.get_by_label("Op", exact=True).select_option("layer_norm")
    rows, columns = (page.get_by_label(name, exact=True) for name in "mn")
    rows.fill("1..16")
    columns.fill("0")
    columns.press("Enter")
    expect(problem_beside(columns)).to_contain_text("n must be")
    columns.fill("96")
    columns.press("Enter")
    expect(page.get_by_text("the cost model's best guess")).to_be_visible()
    expect(fact(page, "Checked")).to_contain_text("No")
    press(page, "c")
    expect(page.get_by_role("button", name="Download tw_layer_norm.c")).to_be_visible()
    press(page, "tvm")
    expect(page.get_by_role("alert")).to_contain_text("it has a range")
    expect(page.get_by_role("button", name="Download")).to_have_count(0)

    rows.fill("16")
    rows.press("Enter")
    page.get_by_label("Seconds").fill("1")
    press(page, "Tune it")
    expect(fact(page, "State")).to_have_text("succeeded")
    page.go_back()
    expect(page.get_by_text("This very workload was tuned")).to_be_visible()
    rows.fill("32")
    rows.press("Enter")
    expect(fact(page, "Op")).to_have_text("layer_norm m=32 n=96")
    shoot("lookup")

    page.get_by_label("Op", exact=True).select_option("a program")
    loops = "def double(a):\n    for i in range(len(a)):\n        a[i] *= 2"
    page.get_by_label("Workload, as").fill(json.dumps({"loops": loops, "inputs": {"a": [99]}}))
    press(page, "Look up")
    expect(fact(page, "Loop order")).to_contain_text("i.")
