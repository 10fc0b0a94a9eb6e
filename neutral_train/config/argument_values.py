"""Converts between an argparse option's values and what a YAML file can hold."""

import argparse
import enum
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from neutral_train.config.yaml_file import Document, KeyPath
from neutral_train.errors import ConfigError
from neutral_train.utils.checks import suggestion

SAVED_HEADER = "# Arguments saved by neutral_train, format 1."
MASK = "<masked>"

# Both are matched against the end of a key in snake case.
_SECRET_KEY = re.compile(
    r"(^|_)(auth|authorization|cookies?|credentials?|pass_?(word|wd|phrase)s?|pwd|secrets?"
    r"|(access|api|auth)?token"
    r"|(access|account|api|app|auth|encryption|license|private|secret|subscription)_?keys?)$"
)
_VOCABULARY_KEY = re.compile(
    r"(^|_)(blank|bos|class|cls|end|eod|eol|eos|eot|image|mask|oov|pad|padding|per|sep|separator"
    r"|sos|special|start|stop|unk|unknown)_token$"
)
# The password in a URL, or a token that stands for both the user and the password.
_URL_SECRET = re.compile(r"(://[^/:\s]*:|https?://(?![^/\s]*:[^/\s]*@))([^/\s]+)(?=@)")
_PARAMETER = re.compile(r"(?<![\w-])([\w-]+)=([^&;\s?=][^&;\s?]*)")  # In a query or a DSN.
_URL_SIGNATURE = re.compile(r"(?i)([?&](?:sig|key|[\w-]*signature)=)([^&\s]+)")

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_CONVERSION_ERRORS = (TypeError, ValueError, SyntaxError, KeyError, argparse.ArgumentTypeError)


def parse_bool(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in _TRUE


def is_switch(action: argparse.Action) -> bool:
    return isinstance(action, argparse.BooleanOptionalAction) or (
        action.nargs == 0 and isinstance(action.const, bool)
    )


class FileValue:
    """One entry of a config file, on its way through an option's `type` and `choices`."""

    def __init__(self, action: argparse.Action, document: Document, key: Any) -> None:
        self._action = action
        self._document = document
        self._key = key
        self._type: Any = parse_bool if action.type is bool or is_switch(action) else action.type

    def converted(self) -> Any:
        action, keys = self._action, (str(self._key),)
        value = self._document.data[self._key]
        if value is None:
            return None
        default = to_plain(action.default)
        # argparse itself holds a default to neither `type` nor `choices`, unless it is text.
        if (
            type(value) is type(default)
            and value == default
            and not isinstance(action.default, str)
        ):
            return action.default
        several = action.nargs not in (None, 0, argparse.OPTIONAL)
        if isinstance(action, argparse._ExtendAction):
            return self._list(value, keys, self._one)
        if isinstance(action, argparse._AppendAction):
            return self._list(value, keys, self._several if several else self._one)
        if isinstance(action, argparse._CountAction):
            self._type = int
        is_sequence = isinstance(action.default, (list, tuple)) and isinstance(value, list)
        if several or (is_sequence and self._takes_scalars()):
            value = self._several(value, keys)
        else:
            value = self._one(value, keys)
        return tuple(value) if is_sequence and isinstance(action.default, tuple) else value

    def _takes_scalars(self) -> bool:
        is_path = isinstance(self._type, type) and issubclass(self._type, PurePath)
        return is_path or self._type in (int, float, str, parse_bool)

    def _list(self, value: Any, keys: KeyPath, convert: Callable[[Any, KeyPath], Any]) -> list[Any]:
        if not isinstance(value, list):
            return [convert(value, keys)]
        return [convert(item, (*keys, position)) for position, item in enumerate(value)]

    def _several(self, value: Any, keys: KeyPath) -> list[Any]:
        values, count = self._list(value, keys, self._one), self._action.nargs
        if isinstance(count, int) and len(values) != count:
            raise self._error(keys, f"expected {count} values, not {len(values)}")
        if count == argparse.ONE_OR_MORE and not values:
            raise self._error(keys, "expected at least one value")
        return values

    def _one(self, value: Any, keys: KeyPath) -> Any:
        choices = self._action.choices
        # As typed, so that a text option keeps "1.10" or "no" just as the command line would.
        text = self._document.spellings.get(keys, str(value))
        if isinstance(value, (list, dict)):
            value = self._container(value, keys)
        elif self._is_saved_result():
            value = self._restored(value, text)
        elif self._type is not None:
            value = self._typed(value, text, keys)
        elif choices is not None and value not in choices:
            value = text
        if choices is not None and value not in choices and value != self._action.default:
            names = [str(to_plain(choice)) for choice in choices]
            problem = f"{text!r} is not one of {', '.join(names)}"
            raise self._error(keys, problem, suggestion(text, names))
        return value

    def _is_saved_result(self) -> bool:
        is_function = self._type is not None and not self._takes_scalars()
        return is_function and self._document.first_line == SAVED_HEADER

    def _restored(self, value: Any, text: str) -> Any:
        """`save_args` wrote what `type` returned, so applying `type` again may change it."""
        if text in getattr(self._type, "__members__", ()):
            return self._type[text]
        return self._parsed_back(value, text, text.lower())

    def _parsed_back(self, value: Any, *spellings: str) -> Any:
        """Return what `type` makes of the first spelling that gives `value` again, else `value`."""
        for spelling in spellings:
            with suppress(Exception):  # The function is the user's, and the spelling a guess.
                if to_plain(parsed := self._type(spelling)) == value:
                    return parsed
        return value

    def _typed(self, value: Any, text: str, keys: KeyPath) -> Any:
        kind = self._type
        if kind in (int, float) and isinstance(value, (int, float)) and not isinstance(value, bool):
            if kind is float or float(value).is_integer():
                return kind(value)
        else:
            try:
                return kind(text)
            except _CONVERSION_ERRORS as error:
                if isinstance(kind, enum.EnumMeta) and text in kind.__members__:
                    return kind[text]
                if isinstance(error, argparse.ArgumentTypeError):
                    raise self._error(keys, str(error)) from None
        raise self._error(keys, f"{text!r} is not a valid {getattr(kind, '__name__', 'value')}")

    def _container(self, value: Any, keys: KeyPath) -> Any:
        """A `type` that parses text into a container is given the value back as such text."""
        if self._takes_scalars():
            raise self._error(keys, f"expected one value, not {value!r}")
        if self._type in (list, tuple, set, dict):
            return self._type(value)
        if self._type is None:
            return value
        return self._parsed_back(value, ",".join(map(str, value)), json.dumps(value, default=str))

    def _error(self, keys: KeyPath, problem: str, hint: str = "") -> ConfigError:
        return ConfigError(f"{self._document.where(keys)}: {self._key}: {problem}.{hint}")


def to_plain(value: Any, describe: Callable[[Any], Any] = str) -> Any:
    """Return `value` in types that safe YAML can hold. `describe` is for any other object."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item, describe) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset, range)):
        return [to_plain(item, describe) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return describe(value)


def masked(value: Any, key: object = "", found: list[str] | None = None) -> Any:
    """Return the plain `value` of `key` with MASK for each secret, which is added to `found`."""

    def hide(secret: object) -> str:
        if found is not None:
            found.append(str(secret))
        return MASK

    def walk(node: Any, key: object, is_inside_secret: bool) -> Any:
        is_secret = _names_a_secret(key)
        if isinstance(node, dict):
            return {k: walk(item, k, is_inside_secret or is_secret) for k, item in node.items()}
        if isinstance(node, list):
            return [walk(item, key, is_inside_secret) for item in node]
        if node is None or node == "" or isinstance(node, bool):
            return node
        if not isinstance(node, str):  # `dist_token: {lr_mult: 0}` is a parameter group.
            return hide(node) if is_secret else node
        if is_secret or is_inside_secret:
            return hide(node)
        for pattern in (_URL_SECRET, _URL_SIGNATURE):
            node = pattern.sub(lambda match: match[1] + hide(match[2]), node)
        return _PARAMETER.sub(
            lambda match: f"{match[1]}={hide(match[2])}" if _names_a_secret(match[1]) else match[0],
            node,
        )

    return walk(value, key, False)


def holds_mask(value: Any) -> bool:
    return MASK in str(value)


def _names_a_secret(key: object) -> bool:
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", str(key)).lower().rstrip("_0123456789")
    return bool(_SECRET_KEY.search(words)) and not _VOCABULARY_KEY.search(words)
