import pytest

from tensor_ir.errors import InputError
from tuner.programs.study_file import read_study_file
from tuner.programs.templates import filled

STUDY = 'parameters: {TILE: [16, 32]}\nrun: [sh, run.sh, "{TILE}"]\n'


@pytest.fixture
def read(tmp_path):
    return lambda text, **more: read_study_file(text.encode(), tmp_path / "study.yaml", **more)


def test_words_and_values_stay_as_they_were_typed(read):
    study = read(
        "parameters: {A: [on, no, true, 1e-3], B: 3..5, C: [1]}\n"
        'run: [echo, 1.10, 007, yes, null, 1:30, "{A}"]\nenv: {N: 010, M: "{B}"}'
    )
    assert study.parameters == {"A": ["on", "no", True, 1e-3], "B": [3, 4, 5], "C": [1]}
    assert study.run == ["echo", "1.10", "007", "yes", "null", "1:30", "{A}"]
    assert (study.env, study.unused) == ({"N": "010", "M": "{B}"}, ["C"])


def test_only_a_known_name_in_braces_is_filled_in_and_only_once():
    word = '{A} {B} {{A}} ${HOME} {"a": {"b": 1}}'
    assert filled(word, {"A": "{B}", "B": True}) == '{B} true {A} ${HOME} {"a": {"b": 1}}'


def test_the_key_follows_the_commands_and_the_sources_but_not_the_values(read, tmp_path):
    (source := tmp_path / "run.sh").write_text("true")
    key = read(STUDY).key
    assert key.startswith("study ") and read(STUDY.replace("32", "64") + "repeats: 9").key == key
    others = {read(STUDY + "metric: (1)").key, read(STUDY, name="again").key}
    source.write_text("false")
    assert len({key, *others, read(STUDY).key}) == 4


BAD = {
    "": "must hold one study",
    "run: [sh]": "a study needs parameters",
    STUDY + "metrics: x": "no parameter 'metrics'.*metric",
    STUDY + "metric: seconds": "one pair of brackets",
    STUDY + "metric: '('": "not a regular expression",
    STUDY + "build: gcc -O3 a.c": "build is a list of words",
    STUDY + "build: [sh, {TILE}]": "put one with braces or a colon in quotes",
    STUDY + "build: [sh, -DT={TILE}]": "put a word with braces in quotes",
    STUDY + 'build: [sh, "{TILES}"]': r"uses \{TILES\}, which is no parameter.*TILE",
    STUDY + "build: [no-such-compiler]": "there is no program 'no-such-compiler'",
    STUDY + "constraints: [TILE > 99]": "no configuration was found",
    STUDY + "run_seconds: -1": "run_seconds must be above 0",
    STUDY + "sources: [gone.c]": "cannot read the source",
    STUDY.replace("[16, 32]", "16"): "TILE needs a list",
    STUDY.replace("[16, 32]", "1..999999999"): "at most 100,000 values",
    STUDY.replace("TILE", "folder"): "rename that parameter",
}


@pytest.mark.parametrize(("text", "cause"), BAD.items(), ids=range(len(BAD)))
def test_a_bad_file_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(InputError, match=f"study.yaml.*{cause}"):
        read(text)
