import pytest
from playwright.sync_api import expect

import tilewright as tw
from db.claims import claim_next
from db.jobs import JobOrder, JobQueue
from db.tokens import Tokens
from tensor_ir.entries import parse_entries
from tensor_ir.task import Task
from tests.building import matmul
from tests.model_graph.test_onnx import encoder
from tests.processes import Daemon
from tests.server.dashboard.acting import HOSTILE, download, fact, press, problem_beside
from tests.storing import rows_of
from tuner.answer import Answer

pytestmark = pytest.mark.slow


def test_a_user_signs_in_and_tunes_on_a_fleet(database, page, shoot, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CERTIFICATES", str(tmp_path / "certificates"))
    _, secret = Tokens(database).create("browser", "tune")
    with (
        Daemon("cluster", "--port", 0) as scheduler,
        Daemon("serve", "--port", 0, "--require-tokens", "--cluster", scheduler.address) as server,
        Daemon("worker", scheduler.address),
    ):
        page.goto(f"{server.address}/#workers")
        token = page.get_by_label("Token")
        token.fill("wrong")
        token.press("Enter")
        expect(problem_beside(token)).to_contain_text("unknown or revoked")
        token.fill(secret)
        token.press("Enter")
        expect(page.get_by_role("cell", name="idle")).to_be_visible()
        shoot("workers")

        page.get_by_role("link", name="Jobs").click()
        page.get_by_label("Workloads").fill(
            f"name,op,m,n,k,count\n{HOSTILE},matmul,256,192,128,4\nrows,softmax,64,512,,1"
        )
        page.get_by_label("Seconds").fill("30")
        press(page, "Tune")
        expect(page.get_by_role("link", name=HOSTILE)).to_be_visible()
        expect(page.get_by_role("img", name="Predicted against measured")).to_be_visible()
        page.get_by_role("link", name="Workers").click()
        page.get_by_role("cell").get_by_role("link").click()
        page.get_by_role("button", name="Cancel").click()
        expect(fact(page, "State")).to_have_text("cancelled")
        assert f"\n'{HOSTILE},4,exact," in download(page, "Download CSV")[1]


def test_an_uploaded_model_shows_its_name_and_where_the_time_goes(url, page, shoot, tmp_path):
    (model := tmp_path / "my encoder.onnx").write_bytes(encoder().SerializeToString())
    page.goto(url)
    page.get_by_label("or a file").set_input_files(model)
    page.get_by_label("Seconds").fill("4")
    press(page, "Tune")
    sizes = page.get_by_label("open sizes")
    expect(problem_beside(sizes)).to_contain_text("batch")
    shoot("jobs")
    sizes.fill("batch = 1, length=16")
    expect(page.get_by_role("alert")).to_have_count(0)
    sizes.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("my encoder.onnx")
    expect(fact(page, "State")).to_have_text("succeeded")
    layers = page.get_by_role("list", name="Time of each layer").locator("li")
    assert (
        layers.count()
        == page.get_by_role("cell", name="tuned").count()
        - page.get_by_role("cell", name="not tuned").count()
        > 1
    )
    expect(layers.first).to_contain_text("before")
    shoot("model")

    page.go_back()
    expect(page.get_by_text("my encoder.onnx is tuned in place of the text")).to_be_visible()
    expect(sizes).to_have_value("batch = 1, length=16")
    expect(page.get_by_label("Workloads")).to_be_disabled()
    press(page, "Remove the file")
    expect(page.get_by_label("Workloads")).to_be_focused()
    assert page.get_by_label("or a file").input_value() == ""


def test_errors_stand_beside_their_cause_and_omissions_need_consent(url, page):
    page.goto(url)
    text = page.get_by_label("Workloads")
    text.fill("op,m,n\nmatmul,1,2")
    press(page, "Tune")
    expect(problem_beside(text)).to_contain_text("row 2: matmul needs k")
    expect(text).to_be_focused()
    text.fill("op,m,n,k,owner\nmatmul,3,2,2,me")
    page.get_by_label("Target").select_option("cuda:rtx4090")
    page.get_by_label("Threads").fill("2")
    press(page, "Tune")
    expect(page.get_by_text("The column owner means nothing")).to_be_visible()
    page.keyboard.press("Enter")
    expect(problem_beside(page.get_by_label("Threads"))).to_contain_text("for CPU targets")
    expect(page.get_by_role("alert")).to_have_count(1)


def test_a_refresh_loses_no_click_and_a_partial_total_says_so(url, served, page, shoot):
    """The test is the job's runner, on hardware that the server lacks."""
    task = Task.parse(matmul(64, 8, 8, name="first"), "cpu:neon", 1)
    entries = parse_entries([task.workload, matmul(65, 8, 8, name="second")])
    job = JobQueue(served).submit(JobOrder(entries, task.target, 100))
    claim = claim_next(served, lambda wanted: wanted if wanted == task.target else None, 600)
    for spent_s, best_s in ((1, 900e-6), (2, 698e-6), (3, 698e-6)):
        figures = {"elapsed_s": spent_s, "trials": spent_s, "best_s": best_s}
        claim.report("progress", {"position": 0, "name": "first"} | figures, spent_s)
    claim.set_results({0: Answer(task, rows_of(task, 4), "exact", 878e-6).to_json()})

    page.goto(f"{url}/#jobs/{job.id}")
    expect(fact(page, "Partial latency")).to_have_text("878 us, for only 1 of 2 workloads")
    expect(page.get_by_role("img", name="Latency against")).to_contain_text("winner: 878 us")
    expect(page.get_by_text("It ends at 698 us")).to_be_visible()
    expect(page.get_by_text("900 us before, 878 us after")).to_be_visible()
    expect(page.get_by_role("cell", name="not yet")).to_be_visible()

    page.route("**/summary", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_have_text("The server does not answer.")
    page.get_by_role("link", name="first").focus()
    claim.renew(5)
    page.unroute("**/summary")
    expect(fact(page, "Spent")).to_contain_text("5.0 s")
    expect(page.get_by_role("link", name="first")).to_be_focused()
    expect(page.get_by_role("alert")).to_have_count(0)

    page.get_by_role("button", name="Cancel").hover()
    page.mouse.down()
    claim.renew(6)
    page.wait_for_event("response", lambda response: "/charts" in response.url)
    page.mouse.up()
    expect(fact(page, "State")).to_have_text("cancelling")
    claim.release(7)
    expect(page.get_by_role("cell", name="never reached")).to_be_visible()
    shoot("job")
    with tw.Client(url) as client:
        assert client.summary(job.id)["partial"]
