"""A process that loads a model gives back LLVM's code, and can still compile."""

import subprocess
import sys

import pytest

from tests.tilewright_runtime.test_standing_alone import ROOT

APPLICATION = """
import psutil
from tilewright_runtime.cpu.native import runtime
from tilewright_runtime.cpu.residency import release_llvm_code
before = psutil.Process().memory_info().rss
release_llvm_code()
print(before - psutil.Process().memory_info().rss, runtime().run_sequence)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_megabytes_are_given_back():
    printed = subprocess.check_output([sys.executable, "-c", APPLICATION], cwd=ROOT)
    released_bytes, address = map(int, printed.split())
    assert released_bytes > 2**20 and address
