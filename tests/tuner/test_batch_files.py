"""Tests that batch files are read as people save them, and that bad ones are refused with a cause."""

import json

import pytest

from tensor_ir.entries import Entry
from tensor_ir.errors import InputError
from tensor_ir.targets.kinds import resolve_target, target_from_json
from tensor_ir.targets.matching import served_as, waiting_for
from tuner.batch_files.batch_file import read_batch

CONV = {"op": "conv2d", "c": 8, "h": 9, "w": 9, "k": 4, "r": 3, "s": 3}
WANTED = [
    {"name": "first", "op": "matmul", "m": 512, "n": 1024, "k": 64, "count": 3},
    {"name": "é, b", "op": "matmul", "m": 7, "n": 8, "k": 9, "count": 1},
]
CLEAN = 'name,op,m,n,k,count\nfirst,matmul,512,1024,64,3\n"é, b",matmul,7,8,9,1\n'
SEMICOLONS = "name;op;m;n;k;count\nfirst;matmul;512,0;1024,0;64,0;3\né, b;matmul;7;8;9;1\n"
YAML = "workloads:\n" + "".join(f"  - {json.dumps(item)}  # a layer\n" for item in WANTED)


def read(text, name="layers.csv", op=None):
    return read_batch(text if isinstance(text, bytes) else text.encode(), name, op)


def described(entries):
    return [entry.to_json() for entry in entries]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN, "a.csv"),
        (CLEAN.encode("utf-8-sig"), "a.CSV"),
        (CLEAN.encode("utf-16"), "a.csv"),
        (CLEAN.encode("utf-16-le"), "a.csv"),
        (CLEAN.replace("\n", "\r\n"), "a.csv"),
        (CLEAN.replace("\n", "\r"), "a.csv"),
        ("sep=;\n" + SEMICOLONS, "a.csv"),
        (SEMICOLONS.replace(";", "\t"), "a.tsv"),
        (
            "Our layers, by name\n\n,,,\n" + CLEAN.replace("\n", "\n,,,,,\n\n") + "# the end",
            "a.csv",
        ),
        (CLEAN.replace("name,op,m,n,k,count", " Name , OP, M ,N,K,Count "), "a.csv"),
        (CLEAN.replace("512,1024", '512.0,"1,024"').replace("matmul", "MatMul"), "a.csv"),
        (CLEAN.replace("\n", ",,\n"), "a.csv"),
        (CLEAN.replace(",3\n", ",1\nname,op,m,n,k,count\ntwin,matmul,512,1024,64,2\n"), "a.csv"),
        (CLEAN, "stdin"),
        (json.dumps(WANTED), "a.json"),
        (json.dumps({"workloads": WANTED}, indent=1).encode("utf-16"), "stdin"),
        ("\r\n\r\n".join(map(json.dumps, WANTED)), "a.jsonl"),
        ("\n".join(map(json.dumps, WANTED)), "stdin"),
        (YAML, "a.yml"),
        (YAML, "stdin"),
        (json.dumps(read(CLEAN).to_json()), "a.json"),
    ],
    ids=range(21),
)
def test_a_file_as_people_save_it_gives_the_clean_files_result(content, name):
    listing = read(content, name)
    assert described(listing.entries) == described(map(Entry.parse, WANTED))
    assert not listing.ignored_columns and not listing.skipped


@pytest.mark.parametrize(
    ("headings", "cells", "meaning"),
    [
        ("Stride H,stride_w", "2,1", {"stride": [2, 1]}),
        ("pad_top,pad_left,pad_bottom,pad_right", "1,2,3,4", {"pad": [1, 2, 3, 4]}),
        ("padding,pad_w,pad_bottom", "1,2,0", {"pad": [1, 2, 0, 2]}),
        (
            "dilation_w,strides,bias",
            "2,2x1,TRUE",
            {"dilation": [1, 2], "stride": [2, 1], "bias": True},
        ),
        ("pad,batch,activation", '"1,0",2,', {"pad": [1, 0], "n": 2}),
    ],
)
def test_columns_for_each_side(headings, cells, meaning):
    (entry,) = read(f"c,h,w,k,r,s,{headings}\n8,9,9,4,3,3,{cells}", op="conv2d").entries
    assert entry.workload.key == Entry.parse(CONV | meaning).workload.key


@pytest.mark.parametrize("cell", ["0,001", "1,00E-03"])
def test_a_fraction_may_have_a_decimal_comma(cell):
    (entry,) = read(f"op;m;n;eps\nlayer_norm;4;8;{cell}\n").entries
    assert (
        entry.workload.key
        == Entry.parse({"op": "layer_norm", "m": 4, "n": 8, "eps": 0.001}).workload.key
    )


def test_what_is_left_out_is_listed():
    listing = read("op,m,n,k,Out H,c,count\nmatmul,2,3,4,9,5,\nmatmul,9,9,9,9,,0\n")
    assert listing.ignored_columns == ["Out H", "c"]
    assert (len(listing.entries), listing.skipped) == (
        1,
        [{"name": "row 3", "reason": "its count is 0"}],
    )


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (CLEAN.replace("512", "51x"), "a.csv", "a.csv, row 2: m must be a whole number"),
        (CLEAN.replace("512", "1.024"), "a.csv", "row 2: m must be a whole number, not 1.024"),
        (CLEAN.replace("512", "2.000"), "a.csv", "row 2: m is 2.000, which may mean 2 or 2000"),
        ("Title\n\n" + CLEAN.replace(",9,1", ""), "a.csv", "row 5: it has 4 cell"),
        (CLEAN.replace("1024", "1,024"), "a.csv", "row 2: it has 7 cell"),
        (CLEAN.replace("count", "K"), "a.csv", "two columns for k"),
        (CLEAN.replace("count", "cont"), "a.csv", "'cont' looks like a misspelt count"),
        ("m,n,k\n1,2,3", "a.csv", "row 2: it has no op"),
        ("a,b\n1,2", "a.csv", "no header row"),
        ("op,m,n,k\n", "a.csv", "lists no workload"),
        (CLEAN.encode("cp1252"), "a.csv", "not UTF-8 text at line 3"),
        (b"PK\x03\x04", "a.xlsx", "save a table as CSV"),
        (" \n", "a.json", "is empty"),
        ('{"op": "softmax", "m": NaN, "n": 2}', "a.json", "m must be a whole number, not nan"),
        ('[{"op": "matmul", "name": "x"}]', "a.json", r"workload 1 \('x'\): matmul needs m, n, k"),
        ('{"op": "softmax", "m": 2, "n": 2}\n{', "a.jsonl", "line 2 is not valid JSON"),
        ("- op: matmul\n  m: 010", "a.yaml", "line 2: YAML does not read 010"),
        ("- m: 1\n  m: 2", "a.yaml", "'m' is given twice"),
        ("- !!python/object/apply:os.getpid []", "a.yaml", "not valid YAML"),
        ("seconds: 3\nworkloads: []", "a.yaml", "seconds, which is an option"),
    ],
    ids=range(20),
)
def test_a_bad_file_names_the_row_and_the_cause(content, name, cause):
    with pytest.raises(InputError, match=cause):
        read(content, name)


def test_which_hardware_serves_which_target():
    def machine(preset, **changes):
        return target_from_json(resolve_target(preset).to_json() | changes)

    wide, board = machine("cpu:avx512", name="Xeon"), machine("cuda:l4", name="NVIDIA L4")
    assert served_as(resolve_target("cpu:avx2"), wide) == resolve_target("cpu:avx2")
    assert served_as(wide.with_threads(2), wide).threads == 2
    assert served_as("cuda", board) == served_as(resolve_target("cuda:l4"), board) == board
    for wanted, hardware in [
        (wide.with_threads(5), wide),
        (machine("cpu:avx2", name="Ryzen"), wide),
        (resolve_target("cpu:neon"), wide),
        (resolve_target("cuda:l4"), machine("cuda:l4", name="NVIDIA L40")),
        (board, wide),
    ]:
        assert served_as(wanted, hardware) is None
    assert waiting_for("cuda", [wide]).startswith(
        "a worker with any NVIDIA GPU. Those present have Xeon"
    )
    assert waiting_for("cuda", [wide, board]) is None


@pytest.mark.parametrize(
    "content",
    [
        CLEAN + "#fc2,matmul,4096,4096,4096,1\n",
        CLEAN.replace("first,", "  # stage 1, from the paper\nfirst,"),
        CLEAN.replace("first,", '# for the,"big model\nfirst,'),
        CLEAN.replace("first,", '"# saved, by a spreadsheet",,,,,\nfirst,'),
        "#name,op,k,n,m,count,dtype\n" + CLEAN,
        "# " + CLEAN,
        SEMICOLONS.replace("first;", "#old;matmul;1;1;1;1\nfirst;"),
    ],
    ids=range(7),
)
def test_a_comment_is_passed_over_whatever_it_holds(content):
    assert described(read(content).entries) == described(map(Entry.parse, WANTED))


def test_a_hash_in_quotes_is_data():
    (entry,) = read('name,op,m,n,notes,k\n"#1",matmul,2,3,"two\n# lines",4\n').entries
    assert (entry.workload.name, entry.workload.inputs[0].shape) == ("#1", (2, 4))


def test_yaml_aliases_merge_keys_exponents_and_names():
    text = "- &a {op: rms_norm, m: 2, n: 3, eps: 1e-3, name: 01}\n- {<<: *a, m: 4, name: no}\n- *a"
    first = {"op": "rms_norm", "m": 2, "n": 3, "eps": 0.001, "name": "01", "count": 2}
    wanted = [first, first | {"m": 4, "name": "no", "count": 1}]
    assert described(read(text, "a.yaml").entries) == described(map(Entry.parse, wanted))


def doubling(first, template, levels=40):
    later = (f"k{n}: &k{n} {template.replace('@', f'*k{n - 1}')}\n" for n in range(1, levels + 1))
    return f"k0: &k0 {first}\n" + "".join(later)


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (doubling("[1]", "[@, @]"), "a.yaml", "over the limit of 2,000,000 values"),
        (doubling("[1]", "[@, @]") + "? *k40\n: 1", "a.yaml", "a key must be a word"),
        (doubling("{m: 1}", "{<<: [@, @]}"), "a.yaml", "over the limit of 2,000,000 values"),
        (doubling("x" * 9000, "[@, @]", 10), "a.yaml", "8,388,608 characters"),
        ("---\n".join([doubling("[1]", "[@, @]", 17)] * 3), "a.yaml", "over the limit"),
        ("- &a [*a]", "a.yaml", "contains an alias of itself"),
        ("- " * 2000, "a.yaml", "nests too deeply"),
        ("- !!timestamp x", "a.yaml", "does not fit its type"),
        ("- !!bool maybe", "a.yaml", "does not fit its type"),
        ("- {op: softmax, m: +010, n: 2}", "a.yaml", r"does not read \+010"),
        ("- {op: softmax, m: 1:30.0, n: 2}", "a.yaml", "does not read 1:30.0"),
        ("op,shape\ntranspose," + "1    " * 60 + "y", "a.csv", "row 2: shape must be a list"),
        ('op,m,n,notes\nsoftmax,2,3,"a\nsoftmax,4,5,b\n', "a.csv", "row 2: a quote is opened"),
    ],
    ids=range(13),
)
def test_a_file_that_would_expand_or_be_misread_is_refused(content, name, cause):
    with pytest.raises(InputError, match=cause):
        read(content, name)


@pytest.mark.parametrize(
    "table",
    [
        "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, Num Filter, "
        "Strides,\nstem, 9, 11, 3, 3, 8, 4, 2,",
        "layer,W,H,C,K,R,S,Wstride,Hstride\nstem,11,9,8,4,3,3,2,2",
        "name,layer,height,width,in_channels,out_channels,kernel_size,stride\nstem,1,9,11,8,4,3,2",
    ],
    ids=["SCALE-Sim", "Timeloop", "PyTorch"],
)
def test_the_headings_of_other_tools_are_read_and_imply_a_convolution(table):
    wanted = Entry.parse(CONV | {"name": "stem", "w": 11, "stride": 2})
    assert described(read(table).entries) == described([wanted])
