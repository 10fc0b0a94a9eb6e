import argparse
import enum
from pathlib import Path

import pytest

import neutral_train as nt
from neutral_train.errors import ConfigError
from support import ROOT


def parse(text, *words, **options):
    """Each keyword is an option, with the arguments of `add_argument`."""
    parser = nt.ConfigArgumentParser()
    for name, settings in options.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **settings)
    Path("c.yaml").write_text(text)
    return vars(parser.parse_args(["-c", "c.yaml", *words]))


def test_the_command_line_wins_then_the_file_then_the_default():
    number = {"type": int, "default": 0}
    parsed = parse("a: 1\nb: 1", "--a", "2", a=number, b=number, c=number)
    assert parsed == {"a": 2, "b": 1, "c": 0}


def test_scientific_notation_gives_floats_everywhere():
    parsed = parse(
        "typed: 1e-3\nuntyped: 1.0e3\nlisted: [1e-3, 1.0e3]\nnested: {a: [2E5]}\nsteps: 1e3",
        typed={"type": float},
        untyped={},
        listed={"nargs": "+"},
        nested={},
        steps={"type": int},
    )
    expected = {
        "typed": 0.001,
        "untyped": 1000.0,
        "listed": [0.001, 1000.0],
        "nested": {"a": [2e5]},
    }
    assert repr(parsed) == repr({**expected, "steps": 1000})


@pytest.mark.parametrize(
    ("settings", "on", "off"),
    [
        ({"action": argparse.BooleanOptionalAction}, ["--amp"], ["--no-amp"]),
        ({"action": "store_true"}, ["--amp"], ["--amp=false"]),
        ({"type": bool}, ["--amp", "True"], ["--amp", "False"]),
    ],
)
def test_booleans_can_be_overruled_both_ways(settings, on, off):
    assert parse("amp: true", amp=settings)["amp"] is True
    assert parse("amp: false", amp=settings)["amp"] is False
    assert parse("amp: true", *off, amp=settings)["amp"] is False
    assert parse("amp: false", *on, amp=settings)["amp"] is True


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        ("1.5", {"type": int}, "'1.5' is not a valid int"),
        ("true", {"type": float}, "'true' is not a valid float"),
        ("adma", {"choices": ["adam", "sgd"]}, "not one of adam, sgd. Did you mean 'adam'"),
        ("[1, 2, 3]", {"type": int, "nargs": 2}, "expected 2 values"),
        ("[1, 2]", {"type": int}, "expected one value"),
        ("maybe", {"action": "store_true"}, "expected true or false"),
    ],
)
def test_bad_values_name_the_file_and_line(value, settings, message):
    with pytest.raises(ConfigError, match=f"c.yaml, line 2: x: .*{message}"):
        parse(f"# settings\nx: {value}", x=settings)


def test_an_unknown_key_gets_a_suggestion_only_if_one_is_close():
    with pytest.raises(ConfigError) as caught:
        parse("colour: red", batch_size={})
    assert str(caught.value) == "Unexpected configuration entry: colour"
    with pytest.raises(ConfigError, match=r"entry: bach_size\. Did you mean 'batch_size'\?"):
        parse("bach_size: 1", batch_size={})


def test_text_stays_as_typed_and_is_converted_once():
    text = {"type": str}
    parsed = parse("a: 1.10\nb: no\nc: x", a=text, b=text, c={"type": lambda word: word + "!"})
    assert parsed == {"a": "1.10", "b": "no", "c": "x!"}


def test_the_command_line_replaces_a_list_that_it_would_append_to():
    assert parse("tag: [a]", tag={"action": "append"}) == {"tag": ["a"]}
    assert parse("tag: [a]", "--tag", "b", tag={"action": "append"}) == {"tag": ["a", "b"]}
    steps = {"action": "append", "type": int}
    assert parse("steps: [2, 10]", "--steps", "18", steps=steps) == {"steps": [2, 10, 18]}
    assert parse("loud: 2", "--loud", loud={"action": "count"}) == {"loud": 3}


def test_groups_required_options_and_unknown_arguments():
    parser = nt.ConfigArgumentParser()
    parser.add_argument("data")
    parser.add_argument_group("optimizer").add_argument("--lr", type=float, required=True)
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("--epochs", type=int)
    either.add_argument("--iters", type=int)
    Path("c.yaml").write_text("data: here\nlr: 1\nepochs: 3")
    args, rest = parser.parse_known_args(["--config=c.yaml", "--other"])
    assert (vars(args), rest) == (
        {"data": "here", "lr": 1, "epochs": 3, "iters": None},
        ["--other"],
    )
    assert parser.get_default("lr") == 1
    args = parser.parse_args(["there", "--iters", "5", "-c", "c.yaml"])
    assert vars(args) == {"data": "there", "lr": 1, "epochs": None, "iters": 5}
    with pytest.raises(SystemExit):  # Nothing is left over from the file.
        parser.parse_args(["there", "--iters", "5"])


def test_a_subcommand_reads_its_own_file():
    parser = nt.ConfigArgumentParser()
    parser.add_subparsers(dest="command").add_parser("fit").add_argument("--lr", type=float)
    Path("c.yaml").write_text("lr: 0.5")
    assert vars(parser.parse_args(["fit", "-c", "c.yaml"])) == {"command": "fit", "lr": 0.5}


def test_an_empty_file_and_a_missing_one():
    assert parse("", a={"default": 1}) == parse("# nothing\n", a={"default": 1}) == {"a": 1}
    with pytest.raises(ConfigError, match=r"Cannot read the config file gone\.yaml"):
        nt.ConfigArgumentParser().parse_args(["-c", "gone.yaml"])


def test_help(capsys):
    with pytest.raises(SystemExit) as caught:
        parse("lr: 0.5", "--help", lr={"help": "now %(default)s", "required": True})
    assert caught.value.code == 0
    text = capsys.readouterr().out
    assert "--config FILE" in text
    assert "now 0.5" in text


def test_what_is_saved_loads_again():
    class Mode(enum.Enum):
        FAST = "fast"

    def new_parser():
        parser = nt.ConfigArgumentParser()
        parser.add_argument("--size", type=int, nargs=2, default=(3, 4))
        parser.add_argument("--steps", type=lambda text: tuple(map(int, text.split(","))))
        parser.add_argument("--out", type=Path)
        parser.add_argument("--name")
        parser.add_argument("--mode", type=Mode, choices=list(Mode))
        parser.add_argument("--lr", type=float, default=1e-8)
        parser.add_argument("--no-cache", dest="cache", action="store_false")
        parser.add_argument("--resume")
        return parser

    words = ["--steps", "8,11", "--out", "runs/é: 1", "--name", "1e3", "--mode", "fast"]
    args = new_parser().parse_args([*words, "--no-cache"])
    nt.save_args(args, "new/folder/args.yaml")
    assert new_parser().parse_args(["-c", "new/folder/args.yaml"]) == args
    nt.save_args(args, "other.yaml", rank=1)
    assert not Path("other.yaml").exists()


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"type": lambda text: int(text) * 1024}, ["--x", "2"]),
        ({"type": lambda text: Size[text]}, ["--x", "LARGE"]),
        ({"type": lambda text: Size[text.upper()], "choices": list(Size)}, ["--x", "large"]),
        ({"type": str, "default": False}, []),
        ({"nargs": "+", "default": []}, []),
        ({"choices": ["a"], "default": "none"}, []),
        ({"type": int, "default": float("inf")}, []),
    ],
)
def test_unusual_options_load_as_they_were_saved(settings, words):
    parser = nt.ConfigArgumentParser()
    parser.add_argument("--x", **settings)
    args = parser.parse_args(words)
    nt.save_args(args, "args.yaml")
    assert repr(parser.parse_args(["-c", "args.yaml"])) == repr(args)


def test_a_subcommands_saved_arguments_load_again():
    parser = nt.ConfigArgumentParser()
    parser.add_argument("--seed", type=int)
    parser.add_subparsers(dest="command").add_parser("fit").add_argument("--lr", type=float)
    args = parser.parse_args(["--seed", "3", "fit", "--lr", "2"])
    nt.save_args(args, "args.yaml")
    assert parser.parse_args(["fit", "-c", "args.yaml"]) == args
    assert parser.parse_args(["--seed", "4", "fit", "-c", "args.yaml"]).seed == 4


def test_the_last_word_on_a_switch_wins():
    assert parse("", "--amp=false", "--amp", amp={"action": "store_true"}) == {"amp": True}
    assert parse("", "--amp", "--amp=false", amp={"action": "store_true"}) == {"amp": False}


def test_saved_arguments_hold_no_secret_and_ask_for_it_again():
    def build(**options):
        parser = nt.ConfigArgumentParser()
        parser.add_argument("--api-key", **options)
        parser.add_argument("--pad-token")
        return parser

    nt.save_args(build().parse_args(["--api-key", "hunter2", "--pad-token", "_"]), "args.yaml")
    assert "hunter2" not in Path("args.yaml").read_text()
    with pytest.raises(ConfigError, match="line 2: api_key was masked"):
        build().parse_args(["-c", "args.yaml"])
    args = build().parse_args(["-c", "args.yaml", "--api-key", "new"])
    assert vars(args) == {"api_key": "new", "pad_token": "_"}
    assert build(default="own").parse_args(["-c", "args.yaml"]).api_key == "own"
    Path("keys.yaml").write_text("api_key: later")
    assert build().parse_args(["-c", "args.yaml", "-c", "keys.yaml"]).api_key == "later"


def test_arguments_that_the_first_release_saved():
    parser = nt.ConfigArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--sizes", type=int, nargs="+")
    parser.add_argument("--name")
    parser.add_argument("--note")
    args = parser.parse_args(["-c", str(ROOT / "tests/fixtures/config_1/args.yaml")])
    assert (args.lr, args.amp, args.sizes, args.name, args.note) == (
        1e-3,
        True,
        [2, 10],
        "no",
        None,
    )
    assert parser.parse_args([]).lr is None  # A file holds for one parse.
