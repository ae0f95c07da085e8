"""In headless Chromium. With $SCREENSHOTS, each page is saved in that folder."""

import os

import pytest
from playwright.sync_api import expect, sync_playwright

from db.tokens import Tokens
from tests.building import require_program
from tests.processes import Daemon

pytestmark = pytest.mark.slow

HOSTILE = "=<img src=x onerror=alert(1)>"
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=require_program("chromium"), args=FLAGS
        )
        expect.set_options(timeout=90_000)
        yield browser.new_page(viewport={"width": 1200, "height": 800})
        browser.close()


def shoot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def test_a_user_signs_in_tunes_and_browses(database, page):
    asked, faults = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    _, secret = Tokens(database).create("browser", "tune")
    with Daemon("serve", "--port", 0, "--require-tokens") as server:
        page.goto(server.address)
        page.get_by_label("Token").fill(secret)
        page.get_by_role("button", name="Sign in").click()

        page.get_by_label("Workloads").fill("op,m,n\nmatmul,1,2")
        page.get_by_role("button", name="Tune").click()
        expect(page.get_by_role("alert")).to_contain_text("row 2: matmul needs k")
        page.get_by_label("Workloads").fill(
            f"name,op,m,n,k,count\n{HOSTILE},matmul,256,192,128,4\nrows,softmax,64,512,,1"
        )
        page.get_by_label("Seconds").fill("20")
        page.get_by_role("button", name="Tune").click()

        expect(page.get_by_role("img", name="Latency against time")).to_be_visible()
        expect(page.locator("dd .running")).to_be_visible()
        expect(page.get_by_role("link", name="rows")).to_be_visible()
        expect(
            page.get_by_role("img", name="Predicted against measured").locator("circle").first
        ).to_be_visible()
        shoot(page, "job")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("dd .cancelled")).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        assert f"\n'{HOSTILE},4,exact," in download.value.path().read_text()

        page.get_by_role("link", name="Schedules").click()
        expect(page.get_by_role("cell", name="256×128, 128×192")).to_be_visible()  # noqa: RUF001
        shoot(page, "schedules")
        page.get_by_role("link", name=HOSTILE).click()
        expect(page.get_by_role("img", name="Roofline")).to_be_visible()
        expect(page.get_by_role("heading", level=1)).to_have_text(HOSTILE)
        page.get_by_role("button", name="llvm").click()
        expect(page.get_by_text("define void @tw_run")).to_be_visible()
        shoot(page, "schedule")
        page.get_by_role("link", name="Workers").click()
        expect(page.get_by_role("cell", name="idle").first).to_be_visible()
        page.get_by_role("link", name="Jobs").click()
        expect(page.get_by_role("cell", name="cancelled")).to_be_visible()
        shoot(page, "jobs")
        assert not faults and not page.locator("main img").count()
        assert all(url.removeprefix("blob:").startswith(server.address) for url in asked)
