"""Headless Chromium on a real server. With $SCREENSHOTS, `shoot` saves pages in that folder."""

import os

import pytest
from playwright.sync_api import expect, sync_playwright

from db.connection import Database
from tests.building import require_program
from tests.processes import Daemon

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 740}


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        path = require_program("chromium")
        launched = playwright.chromium.launch(executable_path=path, args=FLAGS)
        expect.set_options(timeout=90_000)
        yield launched
        launched.close()


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    with Database(tmp_path_factory.mktemp("dashboard") / "served.db") as database:
        yield database


@pytest.fixture(scope="package")
def url(served):
    with Daemon("serve", "--port", 0, "--db", served.location) as server:
        yield server.address


@pytest.fixture
def page(browser):
    """After each test: no script has failed, no text has become markup, and no other host was asked."""
    opened, asked, faults = browser.new_page(viewport=DESKTOP), [], []
    opened.on("request", lambda request: asked.append(request.url.removeprefix("blob:")))
    opened.on("pageerror", lambda error: faults.append(error.stack))
    opened.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    opened.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    yield opened
    images = opened.locator("main img").count()
    opened.close()
    assert not faults and not images
    assert all(address.startswith("http://127.0.0.1:") for address in asked)


@pytest.fixture
def shoot(page):
    """Gives a function that requires the page to fit a phone's width, and saves it at both widths."""

    def shoot_as(name):
        assert not page.locator("main img").count()
        for suffix, size in (("-phone", PHONE), ("", DESKTOP)):
            page.set_viewport_size(size)
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{name}{suffix}.png", full_page=True)

    return shoot_as
