"""The tuned kernel, looked up in a fresh process as a user would."""

import tilewright as tw
from benchmarks.cases import Case
from benchmarks.contenders import Variants


def variants(case: Case, threads: int, source: str) -> Variants:
    inputs, out = case.inputs(), case.new_output()
    constants = {t.name: inputs.pop(t.name) for t in case.workload.inputs if t.constant}
    kernel = tw.lookup(case.workload, threads=threads, db=source).bind(**constants)
    arguments = tuple(inputs.values())
    yield lambda: kernel(*arguments, out=out)
