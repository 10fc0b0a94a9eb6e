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
        ("a: &x [*x]", "line 1: an alias repeats"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
    ],
)
def test_faults_name_the_file_and_the_line(content, message):
    with pytest.raises(ConfigError, match=f"c.yaml, {message}"):
        read(content)


@given(
    st.dictionaries(
        st.text("abc_", min_size=1),
        st.text() | st.text("0123456789e.-_:x") | st.integers() | st.floats(allow_nan=False),
    )
)
def test_what_is_written_reads_back(data):
    assert repr(read(dump(data)).data) == repr(data)
