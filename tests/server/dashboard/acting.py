"""What a user does on the dashboard's pages."""

from pathlib import Path

HOSTILE = "=<img src=x onerror=alert(1)>"


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def fact(page, name):
    return page.locator(f'dl > div[data-key="{name}"] > dd').first


def problem_beside(control):
    return control.locator("..").get_by_role("alert")


def download(page, button):
    """Gives the name and the text of the file that a button saves."""
    with page.expect_download() as saved:
        page.get_by_role("button", name=button).click()
    return saved.value.suggested_filename, Path(saved.value.path()).read_text("utf-8-sig")
