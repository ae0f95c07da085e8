"""Batch files: CSV, TSV, JSON, JSON Lines and YAML. An input's first line is the file's suffix."""

import json
import random
import re

from fuzz.mutations import with_changed_json, with_other_number, with_wrapped_operand
from tensor_ir.ops import OPS
from tuner.batch_files.batch_file import is_model, read_batch
from tuner.batch_files.columns import known_columns

_SUFFIXES = ("csv", "tsv", "json", "jsonl", "yaml", "txt")
_FILES = (
    'csv\nname,op,m,n,k,count\nfc1,matmul,8,"1,024",8,3\n# a note, with a comma\n,softmax,4,4,,0\n',
    "csv\nOur layers\n\nOP;C;H;W;K;R;S;Stride H;pad_top;padding\nconv2d;4,0;9;9;4;3;3;2;1;1\n",
    "tsv\nop\tshape\tperm\tequation\tsizes\ntranspose\t2x3x4\t2,0,1\t\t\n"
    "einsum\t\t\tij,j->i\ti:2,j:3\n",
    'txt\nop|m|n|k|numerics|outputs|bias\ndense|2|3|4|{"tf32": true}|Y:float16|yes\n',
    'json\n{"workloads": [{"op": "softmax", "m": 2, "n": 3, "count": 2, "name": "a"}]}',
    'json\n[{"name": "b", "group": "g", "workload": {"program": "Y = X", "inputs": {"X": []}}}]',
    'jsonl\n{"op": "softmax", "m": 2, "n": 3}\n\n{"op": "rms_norm", "m": 2, "n": 3, "eps": 1e-3}\n',
    "yaml\nworkloads:\n- &a {op: matmul, m: 2, n: 3, k: 4}\n- <<: *a\n  m: 5\n  count: 2\n- *a\n",
    "yaml\n- program: |\n    Y[i] = X[i] + 1\n  inputs:\n    X: &s [4]\n---\nop: transpose\nshape: [2, 3]\n",
)
_TEMPLATES = (
    '"@"', "[@]", "[@, @]", "{@: ?}", "&b @", "*a", "[*a, *a]", "!!int @", "!!float @", "!!bool @",
    "!!timestamp @", "!!binary @", "!!set {@}", "!!omap [@]", "{<<: [*a, @]}", "#@", "@,000", "@.0",
)  # fmt: skip
WORDS = [
    *_SUFFIXES, *OPS, *sorted(known_columns()), "workloads", "workload", "program", "inputs",
    "\r\n", "\ufeff", "\u00a0", "<<: ", "? ", "---\n", "!!", "0x", "1e3", ".inf", "2001-02-03", "n/a",
]  # fmt: skip


def seeds() -> list[bytes]:
    return [text.encode() for text in _FILES]


def mutate(data: bytes, rng: random.Random) -> bytes:
    suffix, _, text = data.decode(errors="replace").partition("\n")
    lines = text.split("\n")
    changes = (
        lambda: with_wrapped_operand(text, _TEMPLATES, rng),
        lambda: with_other_number(text, rng),
        lambda: with_changed_json(text, WORDS, rng),
        lambda: "\n".join([*lines, rng.choice(lines)]),
        lambda: re.sub("[,;|\t]", rng.choice(",;|\t"), text),
    )
    return f"{suffix}\n{rng.choice(changes)()}".encode()


def check(data: bytes) -> None:
    suffix, _, content = data.partition(b"\n")
    name = f"layers.{next((s for s in _SUFFIXES if s.encode() == suffix), 'txt')}"
    if is_model(content, name):  # models have a fuzzer of their own
        return
    listing = read_batch(content, name)
    again = read_batch(json.dumps(listing.to_json()).encode(), "again.json")
    assert again.to_json()["workloads"] == listing.to_json()["workloads"]
