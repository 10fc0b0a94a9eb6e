"""What a run saves of its config, and how it loads the user's code."""

import os
import py_compile
import sys
from pathlib import Path

import pytest
import yaml

from neutral_train.cli import main
from neutral_train.config.argument_values import MASK, masked
from neutral_train.recipes.user_code import import_callable

OWN_CODE = """
import pathlib, numpy as np, support
def net(num_classes, backend, licence="hunter2-model"):
    return support.kit_for(backend).mlp((4, 3, num_classes))
def data(token, source, api_key="hunter2-default"):
    pathlib.Path("got").write_text(f"{token} {source['url']}")
    return [(x, int(x.argmax())) for x in np.random.rand(8, 4)]
"""
URL = "ftp://me:hunter2@example.invalid/a"


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    "key",
    "token hf_token accessToken api_key APIKEY X-Api-Key password db_password2 secret "  # noqa: SIM905
    "client_secret aws_secret_access_key Authorization credentials".split(),
)
def test_a_secret_is_masked_at_any_depth(key):
    assert masked({"a": [{key: "x"}, {key: 1234}]}) == {"a": [{key: MASK}] * 2}
    assert masked({key: {"user": "x"}}) == {key: {"user": MASK}}


def test_what_only_looks_like_a_secret_is_kept():
    keys = ["tokenizer", "max_tokens", "pad_token", "eos_token", "token_size", "key", "author"]
    values = {
        **dict.fromkeys(keys, "x"),
        "use_auth_token": True,
        "password": None,
        "groups": {"*.dist_token": {"lr_mult": 0}},
        "urls": ["https://a.invalid:80/b@2x.png?size=3", "ssh://git@a.invalid/b", "hf:timm/a@b"],
    }
    assert masked(values) == values


@pytest.mark.parametrize(
    "text",
    [
        "https://me:{}@a.invalid/b",
        "postgresql://me@corp:{}@a.invalid:5432/b",
        "redis://:{}@a.invalid",
        "https://{}@a.invalid/b.git",
        "https://a.invalid/b?size=3&api_key={}&v=1",
        "https://a.invalid/b?X-Amz-Signature={}",
        "host=a.invalid password={} port=1",
    ],
)
def test_a_secret_inside_text_is_masked(text):
    assert masked(text.format("hun@ter2")) == text.format(MASK)


def test_no_secret_reaches_the_runs_folder_and_the_saved_config_asks_for_them(kit, capsys):
    Path("secretive.py").write_text(OWN_CODE)
    Path("own.yaml").write_text(
        "model: secretive.py:net\ntrainer: {max_epochs: 1}\n"
        f"data: {{name: 'secretive.py:data', source: {{url: '{URL}'}}}}"
    )
    first = ["train", "own.yaml", "data.token=hunter2", "--backend", kit.name, "--work-dir", "run"]
    assert main(first) == 0
    assert Path("got").read_text() == f"hunter2 {URL}"
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    saved = yaml.safe_load(Path("run/config.yaml").read_text())["data"]
    assert (saved["token"], saved["source"]["url"]) == (MASK, URL.replace("hunter2", MASK))
    assert "api_key" not in saved

    again = ["train", "run/config.yaml", "--work-dir", "again"]
    for name, value in (("data.source.url", URL), ("data.token", "other")):
        assert main(again) == 2
        assert f"Add {name}=VALUE" in capsys.readouterr().err
        again.append(f"{name}={value}")
    assert main(again) == 0
    assert Path("got").read_text() == f"other {URL}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.token=hunter2", "unknown key 'token'"),
        ("data={a:1,password: hunter2}", "unknown key"),
        ("data.credentials.user=hunter2", "unknown key 'credentials'"),
        ("data.token:hunter2", "An override looks like"),
        (f"data.name=folder|data.root={URL}", "is not a folder"),
        (f"data.holdout={URL}", "must be a number"),
        ("data.root=", "there is no value"),
    ],
)
def test_an_error_gives_the_cause_and_no_secret(words, message, capsys):
    Path("a.yaml").write_text("seed: 0")
    assert main(["train", "a.yaml", *words.split("|")]) == 2
    error = capsys.readouterr().err
    assert message in error and "hunter2" not in error


@pytest.mark.parametrize(
    ("words", "dropped"),
    [
        (["optimizer.name=sgd"], ["optimizer.betas"]),
        (["data.name=few.py:load"], ["data.holdout", "data.flip"]),
        (["optimizer.name=sgd", "optimizer.betas=[0.9,0.9]"], []),
    ],
)
def test_a_new_name_is_told_how_to_drop_the_files_other_keys(words, dropped, kit, capsys):
    Path("few.py").write_text(
        "import numpy\ndef load():\n    return [(numpy.ones(3), 0), (numpy.zeros(3), 1)]"
    )
    Path("a.yaml").write_text(
        "model: mlp\ndata: {name: digits, holdout: 0.1, flip: false}\n"
        "optimizer: {name: adam, lr: 0.1, betas: [0.9, 0.99]}\ntrainer: {max_iters: 1}"
    )
    command = ["train", "a.yaml", "--backend", kit.name, *words]
    assert main(command) == 2
    advice = capsys.readouterr().err.partition("what the file sets, add ")[2].split()
    assert advice == [f"{key}=null" for key in dropped]
    assert main(command + advice) == (0 if dropped else 2)


@pytest.mark.parametrize(
    ("name", "edited"),
    [
        ("edited.py:f", "edited.py"),
        ("edited:f", "edited.py"),
        ("importer.py:f", "edited.py"),
        ("parcel.edited:f", "parcel/edited.py"),
    ],
)
def test_an_edit_of_the_same_size_in_the_same_second_is_seen(name, edited):
    Path("parcel").mkdir()
    Path("parcel/__init__.py").touch()
    Path("importer.py").write_text("from edited import f")
    for number in (1, 2):
        Path(edited).write_text(f"f = lambda: {number}")
        os.utime(edited, (1e9, 1e9))
        if number == 1:
            py_compile.compile(edited)
    try:
        assert import_callable(name, Path())() == 2
        Path(edited).write_text("f = lambda: 3")
        assert import_callable(f"{edited}:f", Path())() == 3
    finally:
        for module in ("edited", "importer", "parcel", "parcel.edited"):
            sys.modules.pop(module, None)
