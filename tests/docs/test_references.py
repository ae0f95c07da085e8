"""What the README and the docs point to exists, and what they list is complete."""

import json
import lzma
import re
from collections import Counter
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import CHECKOUT, PAGES, anchors, code, links
from tests.release.requirements import PYPROJECT

PACKAGES = PYPROJECT["tool"]["importlinter"]["root_packages"]
FOLDERS = "|".join(
    [*PACKAGES, r"\.ci", "benchmarks", "docs", "examples", "fuzz", "tests", "training"]
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_relative_links_resolve(page):
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            target = page.parent / link.path if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


@each_page
def test_named_paths_and_benchmarks_exist(page):
    text = "\n".join(code(page))
    paths = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w/.-]*", text)
    for name in re.findall(r"\bbenchmarks\.([a-z_]+)", text):
        is_package = (CHECKOUT / "benchmarks" / name).is_dir()
        paths.append(f"benchmarks/{name}/__main__.py" if is_package else f"benchmarks/{name}.py")
    assert [path for path in paths if not (CHECKOUT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert {f"docs/{page.name}" for page in others} <= set(links(readme))


def test_the_table_of_packages_has_the_rows_that_import_linter_holds():
    page = (CHECKOUT / "docs/architecture.md").read_text()
    table = re.search(r"\| package \| holds \|\n.*\n((?:\|.*\n)+)", page)[1]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()]
    layers = PYPROJECT["tool"]["importlinter"]["contracts"][0]["layers"]
    assert rows == [layer.split(" | ") for layer in layers]


def test_the_python_page_names_every_installed_package():
    assert set(PACKAGES) <= set(code(CHECKOUT / "docs/python.md"))


@pytest.mark.slow
def test_the_cost_model_page_counts_the_trials_of_each_processor():
    trials = Counter()
    with lzma.open(CHECKOUT / "training/cpu-trials.jsonl.xz") as archive:
        for task in map(json.loads, archive):
            trials[task["target"]["id"]] += len(task["trials"])
    page = (CHECKOUT / "docs/cost-model.md").read_text()
    listed = re.findall(r"(?m)^\|.* \| \d+ to [^|]+ \| .* \| ([\d,]+) \|$", page)
    assert sorted(listed) == sorted(f"{count:,}" for count in trials.values())
    assert f"{trials.total():,} measured trials" in page
