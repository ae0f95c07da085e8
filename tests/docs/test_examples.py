"""Every example in the README and the docs runs, and prints what its page shows."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tensor_ir.targets.kinds import resolve_target
from tests.building import require_module, require_program
from tests.docs.pages import PAGES, Block, blocks
from tests.docs.running import SERVER, Reader
from tests.processes import Daemon

# These hardly tune, and show the output that a change to the compiler is likeliest to move.
QUICK_PAGES = {"architecture.md", "development.md", "schedules.md", "service.md", "workloads.md"}

SMALL_MODEL = """<ir_version: 10, opset_import: ["": 17]>
layer (float[batch,64] x, float[64,32] w) => (float[batch,32] y) { y = MatMul(x, w) }"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("TILEWRIGHT_SERVER", raising=False)
    monkeypatch.delenv("TILEWRIGHT_TOKEN", raising=False)


def provide_what_is_named(text):
    """Makes the model that the examples name, and skips if this machine cannot run them."""
    for program in ("cc", "curl"):
        if f"\n{program} " in f"\n{text}":
            require_program(program)
    if "import torch" in text:
        require_module("torch")
    if "Measurer" in text and not resolve_target("cpu:avx2").runs_on(resolve_target("cpu")):
        pytest.skip("it runs a kernel for AVX2")
    if "model.onnx" in text:
        import onnx

        onnx.save(onnx.parser.parse_model(SMALL_MODEL), "model.onnx")
    if "layer.onnx" in text:
        from tests.tilewright.test_models import saved

        text = "layer (float[batch,64] x) => (float[batch,32] y) { y = MatMul(x, w) }"
        saved(Path(), text, w=(64, 32)).rename("layer.onnx")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in QUICK_PAGES else pytest.mark.slow)
        for page in PAGES
        if blocks(page)
    ],
)
def test_a_page(page):
    runnable = "".join(block.text for block in blocks(page) if block.mark is None)
    provide_what_is_named(runnable)
    with ExitStack() as stack:
        server = None
        if SERVER in runnable:
            daemon = stack.enter_context(Daemon("serve", "--port", 0))
            server = daemon.address.removeprefix("http://")
        reader = Reader(server)
        for block in blocks(page):
            reader.follow(block)


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```python\nprint(1)\n```\n```text\n2\n```", "page.md:4 differs"),
        ("```sh\nseq 3\n```\n```text\n...\n3\n...\n1\n```", "page.md:4 differs"),
        ("```sh\nfalse\ntrue\n```", "page.md:1 failed"),
        ("```text\n1\n```", "follows no block"),
        ("```\ntrue\n```", "needs a known language"),
        ("<!-- not run: slow -->\n```sh\ntilewright tune --minutes 1\n```", "is refused"),
    ],
)
def test_a_wrong_example_is_noticed(markdown, complaint, tmp_path):
    page, reader = tmp_path / "page.md", Reader()
    page.write_text(markdown)
    with pytest.raises(AssertionError, match=complaint):
        for block in blocks(page):
            reader.follow(block)


def test_an_example_that_names_a_server_needs_the_tests_own():
    block = Block("page.md:1", "python", f"address = 'http://{SERVER}'", None, None)
    with pytest.raises(AssertionError, match="which the test did not start"):
        Reader().follow(block)
