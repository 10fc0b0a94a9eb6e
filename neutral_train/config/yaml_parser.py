"""The YAML of config files, on ruamel.yaml. Slow to import, so `yaml_file` does that late.

Numbers are YAML 1.2's: 1e-3 is a float, 010 is ten, and 1:30 is text. Booleans are YAML 1.1's,
with yes, no, on and off. Dates are text.
"""

import itertools
import re
from contextlib import suppress
from typing import Any

import yaml
from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import Reader, ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tag import Tag

from neutral_train.config.yaml_file import Document, KeyPath
from neutral_train.errors import ConfigError
from neutral_train.utils.limits import DEEPEST_CONFIG, MOST_CONFIG_VALUES

_STR = "tag:yaml.org,2002:str"
_UNLIKE_RUAMEL = {
    "tag:yaml.org,2002:bool": r"yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "tag:yaml.org,2002:float": r"[-+]?\.[0-9]+[eE][0-9]+",
    # Dates, 0b1, 0o7 and odd underscores. Saved files hold such text without quotes.
    _STR: r"[0-9]{4}-.*|[-+]?(0[bo].*|(0x|\.).*_.*|_.*)",
}


class _Resolver(VersionedResolver):
    processing_version = (1, 2)  # Whatever a %YAML line says.

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        for tag, pattern in _UNLIKE_RUAMEL.items():
            if kind is ScalarNode and implicit[0] and re.fullmatch(pattern, value):
                return Tag(suffix=tag)
        return super().resolve(kind, value, implicit)


class _Scanner(Scanner):
    scanner_processing_version = (1, 1)

    def scan_plain(self) -> Any:
        """In `{betas:[0.9,0.99]}` the colon ends the key, but ruamel.yaml takes it in."""
        token, reader = super().scan_plain(), self.reader
        if self.flow_level and token.value.endswith(":") and reader.peek() in ",[]{}":
            token.value = token.value[:-1].rstrip()
            reader.pointer -= 1
        return token


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as "1e3", which only PyYAML would read as text."""

    def represent_data(self, data: Any) -> Any:
        node: Any = super().represent_data(data)
        if isinstance(data, str) and not data.isprintable():
            node.style = '"'  # PyYAML loses some control characters in any other style.
        elif isinstance(data, str) and _Resolver().resolve(ScalarNode, data, (True, False)) != _STR:
            node.style = "'"
        return node


def to_text(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _new_loader() -> YAML:
    loader = YAML(typ="safe", pure=True)
    loader.Resolver, loader.Scanner = _Resolver, _Scanner
    # `_index` checks keys as typed. ruamel.yaml's own check takes the layers 1.1 and 1.10 for one
    # key, and passes over any mapping that has a `<<`.
    loader.constructor.check_mapping_key = lambda *_: True
    return loader


def _composed(loader: YAML, text: str, origin: str) -> Any:
    """Return the tree of nodes, unless writing it out would take too much."""
    count = itertools.count(1)
    too_deep = f"it is nested over {DEEPEST_CONFIG} levels deep, which is the limit."

    def check(node: Any, above: tuple[Any, ...]) -> None:
        problem = None
        if any(node is each for each in above):
            problem = "an alias repeats itself without end."
        elif len(above) > DEEPEST_CONFIG:
            problem = too_deep
        elif next(count) > MOST_CONFIG_VALUES:
            problem = (
                f"with its aliases it has over {MOST_CONFIG_VALUES} values, which is the limit."
            )
        if problem:
            raise ConfigError(f"{origin}, line {node.start_mark.line + 1}: {problem}")
        for child in () if isinstance(node, ScalarNode) else node.value:
            for each in child if isinstance(node, MappingNode) else [child]:
                check(each, (*above, node))

    try:
        root = loader.compose(text)
    except RecursionError:
        raise ConfigError(f"{origin}: {too_deep}") from None
    if root is not None:
        check(root, ())
    return root


def parse_value(text: str) -> Any:
    """Read one value typed on a command line. What is not YAML stays text."""
    try:
        if (root := _composed(loader := _new_loader(), text, "An override")) is None:
            return text if "#" in text else None
        value = loader.constructor.construct_document(root)
    except ConfigError:
        raise
    except (YAMLError, ValueError, TypeError):
        return text
    if text.lstrip().startswith(("[", "{", '"', "'")):
        return value
    # A bare path or title may hold ": " or " #", which YAML would take apart.
    return text if isinstance(value, (str, list, dict)) or "#" in text else value


def parse_document(raw: bytes, path: str) -> Document:
    """Tabs may indent, where every usual tab width that parses gives the same settings."""
    try:
        text = re.sub(r"\r\n?", "\n", Reader(raw).buffer.strip("\ufeff\0"))
    except ReaderError as error:
        if error.encoding == "unicode":
            problem = f"this is not plain text: it has the character {error.character:#04x}"
            raise ConfigError(f"{path}: {problem}. Save it as UTF-8.") from None
        line = raw.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    # Text pasted from a web page is indented with no-break spaces.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda match: " " * len(match[0]), text)
    with suppress(MarkedYAMLError):
        return _parse(text, path)
    readings, errors = [], []
    for width in (2, 4, 8):
        try:
            readings.append(_parse(_widen_tabs(text, width), path))
        except MarkedYAMLError as error:
            errors.append(error)
    if not readings:
        raise _explain(errors[0], text, path)
    if any(reading.data != readings[0].data for reading in readings):
        line = next(n for n, row in enumerate(text.split("\n"), 1) if re.match(r" *\t", row))
        raise ConfigError(
            f"{path}, line {line}: tabs and spaces are mixed, so the nesting is ambiguous. "
            "Indent with spaces only."
        )
    return readings[0]


def _widen_tabs(text: str, width: int) -> str:
    return re.sub(r"(?m)^[ \t]+", lambda match: match[0].expandtabs(width), text)


def _parse(text: str, path: str) -> Document:
    while True:
        try:
            root = _composed(loader := _new_loader(), text, path)
            break
        except AssertionError as error:  # How ruamel.yaml refuses `%YAML 1.3`.
            raise ConfigError(f"{path}: {error}. Remove the %YAML line.") from None
        except MarkedYAMLError as error:
            # YAML allows a tab as a separator inside a line, but ruamel.yaml does not.
            at = (error.problem_mark or error.context_mark).pointer
            if text[at : at + 1] != "\t" or not text[:at].rpartition("\n")[2].strip():
                raise
            text = f"{text[:at]} {text[at + 1 :]}"
    document = Document(path, {}, first_line=text.partition("\n")[0])
    if root is None or root.tag.endswith(":null"):
        return document
    if not isinstance(root, MappingNode):
        raise ConfigError(
            f"{path}, line {root.start_mark.line + 1}: expected `key: value` lines, "
            "with a space after each colon."
        )
    _index(root, (), document)
    try:
        document.data = loader.constructor.construct_document(root)
    except (ValueError, TypeError) as error:  # Such as `!!int x`, or a mapping within a key.
        raise ConfigError(f"{path}: {error}.") from None
    return document


def _index(node: Any, keys: KeyPath, document: Document) -> None:
    if isinstance(node, ScalarNode):
        document.spellings[keys] = node.value
    elif isinstance(node, SequenceNode):
        for position, item in enumerate(node.value):
            document.lines[(*keys, position)] = item.start_mark.line + 1
            _index(item, (*keys, position), document)
    else:
        for key, value in node.value:
            child, line = (*keys, str(key.value)), key.start_mark.line + 1
            if child in document.lines:
                raise ConfigError(
                    f"{document.path}, line {line}: {key.value!r} is already set on line "
                    f"{document.lines[child]}. Remove one of the two."
                )
            document.lines[child] = line
            _index(value, child, document)


def _explain(error: MarkedYAMLError, text: str, path: str) -> ConfigError:
    rows, problem = text.split("\n"), error.problem or error.context
    line = (error.problem_mark or error.context_mark).line + 1
    hint = "Check the indentation, colons, brackets and quotes here and just above."
    if "escape" in problem or "escape" in str(error.context):
        hint = "Write a path with forward slashes, or in single quotes."
    elif "`" in problem:
        hint = "Remove the ``` lines that came with the pasted text."
    elif "another document" in problem:
        hint = "Remove this `---`: a config is one document."
    for number in range(max(line - 2, 1), min(line, len(rows)) + 1):
        if re.match(r"\s*[\w-]+(:[^\s]|\s*=)", rows[number - 1]):
            line, hint = number, "Write `key: value`, with a colon and then a space."
            break
    return ConfigError(f"{path}, line {line}: not valid YAML ({problem}). {hint}")
