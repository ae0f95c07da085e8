"""What a caller of an export relies on: the order of arguments, overlap, threads, caches and rounding."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from codegen.exports import export, formats_for
from codegen.exports.subject import Subject
from tensor_ir.schedule import INLINE
from tensor_ir.task import Task
from tests.building import planned, program, require_module, require_program, stage
from tests.codegen.consumers import CONSUMERS, STRICT, check_call, imported, in_c, in_llvm
from tuner.exporting import lookup_for

# The program reads `late` first, and `early` last.
REORDERED = {
    "program": ["Y[i,j] = late[i,j] - 3 * middle[i,j] / early[i,j]"],
    "inputs": {"early": [5, 6], "middle": [5, 6], "late": [5, 6]},
    "constants": ["middle"],
}
REVERSAL = program("Y[i:4096] = X[4095-i] + 1", X=[4096])


def reversal(loops="a0:512p a0:1"):
    return Subject(REVERSAL, planned(REVERSAL, stage("s0", loops)), chosen_prefix="reverse")


def slow_unless(formats, quick):
    return [pytest.param(f, marks=() if f in quick else pytest.mark.slow) for f in formats]


@pytest.mark.parametrize("format", slow_unless([*CONSUMERS, "llvm"], quick=["llvm"]))
def test_inputs_are_taken_in_the_order_declared(format, tmp_path):
    subject = lookup_for(format, Task.parse(REORDERED), None).subject()
    call = (CONSUMERS | {"llvm": in_llvm})[format](subject, export(subject, format), tmp_path)
    (result,) = call(*(np.full((5, 6), value, np.float32) for value in (2, 8, 100)))
    assert (result == 88).all()


@pytest.mark.parametrize("target", ["cpu:avx2", "cuda:h100"])
def test_the_heading_gives_the_call_and_the_program_in_the_exports_names(target):
    kernel, inputs = tw.lookup(REORDERED, target=target), "in_early, in_middle, in_late"
    expected = {
        "c": f"own_run({inputs}, out_Y, packed, scratch);",
        "cuda": f"own_run({inputs}, out_Y, packed, scratch, stream);",
        "llvm": "table[0]: in_early\n; table[1]: in_middle\n; table[2]: in_late\n; table[3]: out_Y",
        "numba": f"out_Y = kernel({inputs})",
        "tvm": "out_Y = run(in_early, in_late)",
        "halide": f"out_Y = run({inputs})",
        "mlir": f"out_Y = @own({inputs})",
    }
    for format in expected.keys() & formats_for(target.partition(":")[0]):
        heading = kernel.export(format, prefix="own").partition("\n\n")[0]
        assert expected[format] in heading
        assert "out_Y[i,j] = in_late[i,j] - ((3 * in_middle[i,j]) / in_early[i,j])" in heading
    assert json.loads(kernel.export("json"))["arguments"] == ["early", "middle", "late", "Y"]


def test_the_cuda_launcher_hands_each_kernel_argument_the_right_tensor():
    work = {"program": "Y[i] = B[i] - A[i]", "inputs": {"A": [64], "B": [64]}}
    text = tw.lookup(work, target="cuda:h100").export("cuda", prefix="own")
    assert "table[] = {(char *)in_A, (char *)in_B, (char *)out_Y," in text
    parameters = text.partition("\nown_run_0(")[2].partition(")")[0].split(", ")
    pointers = text.rpartition("char *pointers0[] = {")[2].partition("}")[0].split(", ")
    given = {name.split()[-1]: pointer for name, pointer in zip(parameters, pointers, strict=True)}
    assert given == {"in0": "table[1]", "in1": "table[0]", "s0": "table[2]"}  # in0 is read first


def test_a_name_that_a_language_cannot_spell_is_mapped_in_the_heading():
    work = {"program": "Y[i] = _b[i] - é[i]", "inputs": {"é": [5], "_b": [5]}}
    text = tw.lookup(work).export("c")
    assert 'in_0: float32[5] (declared as "\\u00e9")' in text
    assert "out_Y[i] = in__b[i] - in_0[i]" in text


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tvm", "halide"])
def test_an_array_of_the_right_size_but_the_wrong_shape_is_refused(format, tmp_path):
    subject = lookup_for(format, Task.parse(REORDERED), None).subject()
    call = CONSUMERS[format](subject, export(subject, format), tmp_path)
    with pytest.raises(ValueError, match=r"in_late must have shape \(5, 6\), not \(6, 5\)"):
        call(*(np.ones(shape, np.float32) for shape in [(5, 6), (5, 6), (6, 5)]))


# It prints how many threads the kernel asked OpenMP for, or -1 if a result is wrong.
COUNTING_MAIN = """
#include <stdio.h>
#include <string.h>
#include "reverse.c"

static float x[4096], y[4096];
static char scratch[REVERSE_SCRATCH_BYTES + 1];
static int asked;

void __real_GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
void __wrap_GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
  asked = (int)threads;
  __real_GOMP_parallel(body, data, threads, flags);
}

int main(int count, char **words) {
  if (!strcmp(words[count - 1], "set")) omp_set_num_threads(1);
  #pragma omp parallel num_threads(2) if (!strcmp(words[count - 1], "nested"))
  #pragma omp master
  {
    asked = 1;
    reverse_run(x, y, 0, scratch);
  }
  for (int n = 0; n < 4096; n++) if (y[n] != 1) asked = -1;
  printf("%d", asked);
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs the GNU linker's --wrap")
def test_c_keeps_to_the_callers_thread_limit(tmp_path):
    (tmp_path / "reverse.c").write_text(export(reversal(), "c"))
    (tmp_path / "main.c").write_text(COUNTING_MAIN)
    main, flags = tmp_path / "main", ["-fopenmp", "-DTW_PORTABLE", "-Wl,--wrap=GOMP_parallel"]
    check_call(require_program("gcc"), *STRICT, *flags, f"{main}.c", "-o", main)

    def threads(mode, limit):
        return int(subprocess.check_output([main, mode], env={"OMP_NUM_THREADS": limit}))

    assert threads("plain", "8") == 2  # the schedule's
    assert threads("plain", "1") == 1
    assert threads("set", "8") == 1
    assert threads("nested", "8,8") == 1


@pytest.mark.slow
def test_numba_is_right_when_an_output_overlaps_an_input(tmp_path):
    require_module("numba")
    work = program("Y[i:4096] = X[4095-i] + 1", "Z[i] = 2 * X[i]", X=[4096])
    module = imported(tw.lookup(work).export("numba"), tmp_path)
    memory, other = (module.pack(), module.new_scratch()), np.empty(4096, np.float32)
    for shift in (0, 1, 4095):
        both = np.arange(8192, dtype=np.float32)
        module.run(both[:4096], both[shift : shift + 4096], other, *memory)
        assert (both[shift : shift + 4096] == np.arange(4096, 0, -1)).all()
        assert (other == 2 * np.arange(4096)).all()
    with pytest.raises(ValueError, match="outputs must not overlap each other"):
        module.run(other, both[:4096], both[1:4097], *memory)


def test_numba_does_not_clear_its_scratch():
    assert "np.zeros" not in export(reversal(), "numba")


CACHED_CALLER = """
import numba, numpy as np
from layer import kernel

@numba.njit(cache=True)
def first(x):
    return kernel(x)[0]

print(first(np.arange(4096, dtype=np.float32)), sum(first.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_a_cached_numba_caller_works_in_a_later_process_and_after_tuning_again(tmp_path):
    require_module("numba")
    (caller := tmp_path / "caller.py").write_text(CACHED_CALLER)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    for loops, cache_hits in (("a0:512p a0:1", 0), ("a0:256p a0:1", 1)):
        (tmp_path / "layer.py").write_text(export(reversal(loops), "numba"))
        printed = subprocess.check_output([sys.executable, caller], env=environment, text=True)
        assert printed == f"4096.0 {cache_hits}\n"


MASKED_SOFTMAX = {
    "program": [
        "S[i,j] = (X[i,j] + mask[i,j]) * 0.0883883",
        "M[i] = max[j](S[i,j])",
        "E[i,j] = exp(S[i,j] - M[i])",
        "Z[i] = sum[j](E[i,j])",
        "Y[i,j] = E[i,j] / Z[i]",
    ],
    "inputs": {"X": [6, 37], "mask": [6, 37]},
}


def check_masked_rows(call):
    """A product that is fused in one place and rounded in another makes these rows NaN."""
    scores = np.random.default_rng(0).standard_normal((6, 37), np.float32)
    mask = np.zeros_like(scores)
    mask[2:] = np.finfo(np.float32).min * np.array([[1], [0.9], [0.8], [0.7]], np.float32)
    (weights,) = call(scores, mask)
    np.testing.assert_allclose(weights[2:], 1 / 37, rtol=1e-5)
    np.testing.assert_allclose(weights.sum(1), 1, rtol=1e-5)


def recomputing_softmax():
    """Gives the softmax with its scaled scores inlined, so that each reader computes them again."""
    task = Task.parse(MASKED_SOFTMAX | {"numerics": {"rewrites": False}})
    rows, reduced = "a0:1 a1:8 a1:1v", "a0:1 | r0:1"
    stages = [stage("s0", place=INLINE), stage("s1", reduced), stage("s2", rows)]
    stages += [stage("s3", reduced), stage("s4", rows)]
    return Subject(task.workload, planned(task.workload, *stages))


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", []),
        pytest.param("gcc", ["-O3", "-DTW_PORTABLE", "-march=native"], marks=pytest.mark.slow),
        pytest.param("clang", [], marks=pytest.mark.slow),
    ],
)
def test_c_gives_a_stage_the_same_bits_everywhere(compiler, flags, tmp_path):
    subject = recomputing_softmax()
    check_masked_rows(in_c(subject, export(subject, "c"), tmp_path, compiler, flags))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-DTW_PORTABLE"]], ids=["native", "portable"])
def test_c_divides_by_a_constant_exactly(flags, tmp_path):
    work = program("Y[i] = X[i] / 7", X=[4099])
    subject = Subject(work, planned(work, stage("s0", "a0:8 a0:1v")))
    x = np.arange(4099, dtype=np.float32)
    (quotients,) = in_c(subject, export(subject, "c"), tmp_path, flags=flags)(x)
    assert (quotients == x / np.float32(7)).all()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["numba", "tvm", "halide"])
def test_other_exports_give_a_stage_the_same_bits_everywhere(format, tmp_path):
    subject = recomputing_softmax()
    check_masked_rows(CONSUMERS[format](subject, export(subject, format), tmp_path))
