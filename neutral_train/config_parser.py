"""An argument parser that also reads its options from a YAML file."""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from neutral_train.config.argument_values import (
    SAVED_HEADER,
    FileValue,
    holds_mask,
    is_switch,
    masked,
    parse_bool,
    to_plain,
)
from neutral_train.config.yaml_file import Document, dump, read_document
from neutral_train.errors import ConfigError
from neutral_train.utils.checks import suggestion
from neutral_train.utils.files import StrPath, write_text

__all__ = ["ConfigArgumentParser", "save_args"]

# These add to their default.
_ADDING = (argparse._AppendAction, argparse._AppendConstAction, argparse._CountAction)


class ConfigArgumentParser(argparse.ArgumentParser):
    """An `ArgumentParser` with `-c/--config FILE`. The command line wins over the file.

    The file's values pass through `type` and `choices`, become the defaults until the next parse,
    and satisfy `required`. `type=bool` reads "true" and "false", and `--switch=false` turns off a
    switch that the file turned on. An unknown key or a bad value raises `ConfigError`.

    Args:
        *args: As for `argparse.ArgumentParser`.
        **kwargs: As for `argparse.ArgumentParser`.

    Example:
        >>> parser = ConfigArgumentParser()
        >>> _ = parser.add_argument("--lr", type=float, required=True)
        >>> _ = parser.add_argument("--epochs", type=int)
        >>> save_args({"lr": 1e-3, "epochs": 10}, "args.yaml")
        >>> parser.parse_args(["-c", "args.yaml", "--epochs", "3"])
        Namespace(lr=0.001, epochs=3)
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register("type", bool, parse_bool)
        self._own_defaults: dict[argparse.Action, tuple[Any, Any]] = {}
        self._given: set[argparse.Action] = set()
        self._outer: ConfigArgumentParser | None = None  # The parser that this is a subcommand of.
        if "--config" not in self._option_string_actions:  # A parent parser may have brought it.
            self.add_argument(
                "-c",
                "--config",
                metavar="FILE",
                default=argparse.SUPPRESS,
                help="a YAML file of options; the command line wins over it",
            )

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        """As argparse's, for `args` and `namespace`. The command line outranks the config file."""
        words, switches = self._take_switch_values(sys.argv[1:] if args is None else args)
        self._forget_last_file()
        self._given = set()
        from_file: dict[argparse.Action, Any] = {}
        defaults: dict[str, Any] = {}
        withheld: dict[str, str] = {}
        for path in self._config_paths(words):
            self._read(read_document(path), from_file, defaults, withheld)
        namespace = argparse.Namespace() if namespace is None else namespace
        for action, value in from_file.items():
            self._own_defaults[action] = (action.default, value)
            action.default = value
            # Others are filled in below, as argparse would convert a text again.
            vars(namespace).setdefault(action.dest, value if isinstance(action, _ADDING) else None)
        for name, value in defaults.items():
            vars(namespace).setdefault(name, value)
        with self._not_required([a for a, value in from_file.items() if value is not None]):
            namespace, rest = super().parse_known_args(words, namespace)
        given = {action.dest for action in self._given}
        for name, problem in withheld.items():
            if name not in given:
                raise ConfigError(problem)
        for action, value in from_file.items():
            if action.dest not in given:
                overruled = self._is_excluded_by_command_line(action)
                setattr(
                    namespace, action.dest, self._own_defaults[action][0] if overruled else value
                )
        vars(namespace).update(switches)
        vars(namespace).pop("config", None)
        return namespace, rest

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.option_strings or arg_strings:
            self._given.add(action)
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                subcommand._outer = self
        return super()._get_values(action, arg_strings)

    def _forget_last_file(self) -> None:
        for action, (own, from_file) in self._own_defaults.items():
            if action.default is from_file:
                action.default = own
        self._own_defaults = {}

    def _take_switch_values(self, args: Sequence[str]) -> tuple[list[str], dict[str, bool]]:
        words: list[str] = []
        switches: dict[str, bool] = {}
        for word in args:
            flag, equals, text = word.partition("=")
            action = self._option_string_actions.get(flag)
            if action is not None:
                switches.pop(action.dest, None)  # The last word on an option wins.
            if not equals or action is None or not is_switch(action) or "--" in words:
                words.append(word)
                continue
            meaning = action.const if action.const is not None else not flag.startswith("--no-")
            try:
                switches[action.dest] = parse_bool(text) == meaning
            except argparse.ArgumentTypeError as error:
                self.error(f"argument {flag}: {error}")
        return words, switches

    def _config_paths(self, words: list[str]) -> list[str]:
        """Find the files with a parser that knows the same flags but has no effects."""
        preparser = argparse.ArgumentParser(
            add_help=False, prefix_chars=self.prefix_chars, allow_abbrev=self.allow_abbrev
        )
        preparser.fromfile_prefix_chars = self.fromfile_prefix_chars
        preparser.error = self.error  # type: ignore[method-assign]
        for action in self._actions:
            flags = action.option_strings
            if "--config" in flags:
                preparser.add_argument(*flags, dest="paths", action="append")
            elif flags and action.nargs == 0:
                preparser.add_argument(*flags, dest="other", action="store_true")
            elif flags:
                preparser.add_argument(*flags, dest="other", nargs=action.nargs)
            elif action.nargs in (argparse.PARSER, argparse.REMAINDER):
                preparser.add_argument("rest", nargs=argparse.REMAINDER)  # Another parser's.
        return preparser.parse_known_args(words)[0].paths or []

    def _read(
        self,
        document: Document,
        values: dict[argparse.Action, Any],
        defaults: dict[str, Any],
        withheld: dict[str, str],
    ) -> None:
        """`withheld` gets the options whose values are masked, with what to say of each."""
        actions: dict[str, argparse.Action] = {}
        for action in self._actions:
            if action.dest not in ("help", "config", argparse.SUPPRESS):
                actions.setdefault(action.dest, action)
        # `--learning-rate` with dest "lr" may be written either way. A switch may not: the value
        # of `no-cache: true` would read backwards.
        aliases = {
            flag.lstrip(self.prefix_chars).replace("-", "_"): action
            for action in self._actions
            for flag in action.option_strings
            if action.nargs != 0 and action.dest in actions
        }
        for key, value in document.data.items():
            name = key if key in actions else str(key).replace("-", "_")
            known = actions.get(name) or aliases.get(name)
            dest = known.dest if known else name
            withheld.pop(dest, None)
            if holds_mask(value):
                owner = self._outer if self._outer and not known else self
                # The script's own default may supply it, from the environment for example.
                supplied = masked(to_plain(owner.get_default(dest)), dest) == value
                if not supplied and owner._action_for(dest) not in owner._given:
                    withheld[dest] = (
                        f"{document.where((str(key),))}: {key} was masked when this file was "
                        "saved. Give it on the command line."
                    )
            elif known is not None:
                values[known] = FileValue(known, document, key).converted()
            elif self._outer is not None and (outer := self._outer._action_for(name)):
                if outer not in self._outer._given:
                    defaults[name] = FileValue(outer, document, key).converted()
            elif name in self._defaults:
                if not callable(self._defaults[name]):  # A saved function is only its repr.
                    defaults[name] = value
            else:
                hint = suggestion(key, [*actions, *self._defaults])
                error = ConfigError(f"Unexpected configuration entry: {key}{hint and '.'}{hint}")
                raise error from LookupError(document.where((str(key),)))

    def _action_for(self, dest: str) -> argparse.Action | None:
        return next((action for action in self._actions if action.dest == dest), None)

    @contextmanager
    def _not_required(self, actions: list[argparse.Action]) -> Iterator[None]:
        dests = {action.dest for action in actions}
        met: list[Any] = [a for a in self._actions if a.required and a.dest in dests]
        met += [
            group
            for group in self._mutually_exclusive_groups
            if group.required and any(action.dest in dests for action in group._group_actions)
        ]
        for each in met:
            each.required = False
        try:
            yield
        finally:
            for each in met:
                each.required = True

    def _is_excluded_by_command_line(self, action: argparse.Action) -> bool:
        return any(
            action in group._group_actions and not self._given.isdisjoint(group._group_actions)
            for group in self._mutually_exclusive_groups
        )


def save_args(
    args: argparse.Namespace | Mapping[str, Any], filepath: StrPath, rank: int = 0
) -> None:
    """On rank 0, write `args` as a YAML file that `ConfigArgumentParser` reads again.

    Secrets, such as an `api_key` or the password in a URL, are masked, and must be given again.

    Args:
        args: What `parse_args` returned, or a mapping of option names to values.
        filepath: The file to write. Its folder is made if need be.
        rank: This process's rank. Any other than 0 writes nothing.
    """
    if rank == 0:
        write_text(Path(filepath), f"{SAVED_HEADER}\n{dump(masked(to_plain(args)))}")
