from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neutral_train.config.yaml_file import dump, read_document
from neutral_train.errors import ConfigError

CLEAN = "optimizer:\n  lr: 1e-3\n  steps:\n    - 010\nname: 'é\tb'\n"


def read(content):
    Path("c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_document("c.yaml")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("  ", "\xa0\xa0"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t\n"),
        CLEAN.rstrip(),
    ],
)
def test_files_as_people_save_them(content):
    document = read(content)
    assert document.data == {"optimizer": {"lr": 0.001, "steps": [10]}, "name": "é\tb"}
    assert document.where(("optimizer", "steps", 0)) == "c.yaml, line 4"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: 'a' is already set on line 1"),
        ("a: 1\nb:2\nc: 3", "line 2: .*a colon and then a space"),
        ("a: 1\nb = 2\nc: 3", "line 2: .*a colon and then a space"),
        ("a: [1, 2\nb: 3", "line 2: not valid YAML"),
        ('a: "C:\\Users"', "line 1: .*forward slashes"),
        ("a:\n  b:\n\tc: 1", "line 3: tabs and spaces are mixed"),
        ("- 1\n- 2", "line 1: expected `key: value`"),
        ("a: 1\nb: é".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a: &x {b: 1}\nc:\n  <<: *x\n  d: 1\n  d: 2", "line 5: 'd' is already set on line 4"),
        ("a: &x [*x]", "line 1: an alias repeats"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
    ],
)
def test_faults_name_the_file_and_the_line(content, message):
    with pytest.raises(ConfigError, match=f"c.yaml, {message}"):
        read(content)


def test_utf_16_without_its_mark_is_refused():
    with pytest.raises(ConfigError, match=r"c\.yaml: this is not plain text.*UTF-8"):
        read("a: 1".encode("utf-16-le"))


@pytest.mark.parametrize("start", ["", "%YAML 1.1\n---\n", "%YAML 1.2\n---\n"])
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[yes, No, ON, off, true]", [True, False, True, False, True]),
        ("[y, n, 'yes', ~]", ["y", "n", "yes", None]),
        ("[010, 1_000, 0x1F, 1e-3, .5e3]", [10, 1000, 31, 0.001, 500.0]),
        ("[1:30, 2024-01-02, 0o17, 0b1, -_]", ["1:30", "2024-01-02", "0o17", "0b1", "-_"]),
        (
            "{betas:[0.9,0.99], name: a.py:f, b:}",
            {"betas": [0.9, 0.99], "name": "a.py:f", "b": None},
        ),
        ("[&x {a: 1, b: 2}, {<<: *x, b: 3}]", [{"a": 1, "b": 2}, {"a": 1, "b": 3}]),
    ],
)
def test_what_values_mean(start, text, value):
    assert repr(read(f"{start}x: {text}").data["x"]) == repr(value)


def test_keys_that_are_equal_only_as_numbers_are_no_repeat():
    assert read("1.1: a\n1.10: b").spellings == {("1.1",): "a", ("1.10",): "b"}


@given(
    st.dictionaries(
        st.text("abc_", min_size=1),
        st.text() | st.text("0123456789e.-_:x") | st.integers() | st.floats(allow_nan=False),
    )
)
def test_what_is_written_reads_back(data):
    assert repr(read(dump(data)).data) == repr(data)
