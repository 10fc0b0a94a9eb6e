"""Reads YAML as people save it, and remembers the line of every entry."""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from neutral_train.errors import ConfigError
from neutral_train.utils.files import StrPath

KeyPath = tuple[Any, ...]

_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_INT_PATTERN = re.compile(r"[-+]?([0-9][0-9_]*|0x[0-9a-fA-F]+)$")
_FLOAT_PATTERN = re.compile(
    r"([-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$"
)


class _Loader(yaml.SafeLoader):
    """Numbers as YAML 1.2 has them: 1e-3 is a float, 010 is ten, 1:30 and dates are text."""


class _Dumper(yaml.SafeDumper):
    """Also quotes the strings that `_Loader` would take for numbers."""


_Loader.yaml_implicit_resolvers = {
    first: [rule for rule in rules if not rule[0].endswith((":int", ":float", ":timestamp"))]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(_INT, _INT_PATTERN, list("-+0123456789"))
    _kind.add_implicit_resolver(_FLOAT, _FLOAT_PATTERN, list("-+.0123456789"))
_Dumper.add_representer(  # PyYAML loses some control characters in any other style.
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, None if text.isprintable() else '"'
    ),
)
_Loader.add_constructor(
    _INT, lambda _, node: int(node.value.replace("_", ""), 16 if "x" in node.value else 10)
)


@dataclass
class Document:
    path: str
    data: dict[Any, Any]
    lines: dict[KeyPath, int] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)  # Scalars as they were typed.
    first_line: str = ""

    def where(self, keys: KeyPath) -> str:
        """Return "file, line N" for the entry at `keys`, or for its nearest parent."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.path}, line {self.lines[keys]}" if keys else self.path


def read_document(path: StrPath) -> Document:
    """Read a file whose top level is a mapping. An empty file is an empty mapping."""
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    text = _decode(raw, str(path))
    try:
        return _parse(text, str(path))
    except yaml.YAMLError as error:
        if re.search(r"^ *\t", text, re.MULTILINE):
            return _parse_tab_indented(text, str(path))
        raise _explain(error, text, str(path)) from None


def parse_value(text: str) -> Any:
    """Read one value typed on a command line. What is not YAML stays text."""
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        return text
    if text.lstrip().startswith(("[", "{", '"', "'")):
        return value
    # A bare path or title may hold ": " or " #", which YAML would take apart.
    return text if isinstance(value, (str, list, dict)) or "#" in text else value


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _decode(raw: bytes, path: str) -> str:
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text)
    # Text pasted from a web page is indented with no-break spaces.
    return re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda match: " " * len(match[0]), text)


def _parse(text: str, path: str) -> Document:
    while True:
        loader = _Loader(text)
        try:
            root = loader.get_single_node()
            break
        except yaml.MarkedYAMLError as error:
            # YAML allows a tab as a separator inside a line, but PyYAML does not.
            at = error.problem_mark.index if error.problem_mark else len(text)
            line_start = text.rfind("\n", 0, at) + 1
            if text[at : at + 1] != "\t" or not text[line_start:at].strip():
                raise
            text = f"{text[:at]} {text[at + 1 :]}"
    document = Document(path, {}, first_line=text.partition("\n")[0])
    if root is None or root.tag.endswith(":null"):
        return document
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(
            f"{path}, line {root.start_mark.line + 1}: expected `key: value` lines, "
            "with a space after each colon."
        )
    _index(root, (), document)
    try:
        document.data = loader.construct_document(root)
    except ValueError as error:  # An explicit tag on the wrong text, such as `!!int x`.
        raise ConfigError(f"{path}: {error}.") from None
    return document


def _index(node: yaml.Node, keys: KeyPath, document: Document) -> None:
    if len(keys) > 50 or len(document.lines) > 100_000:
        raise ConfigError(f"{document.where(keys)}: an alias repeats itself without end.")
    if isinstance(node, yaml.ScalarNode):
        document.spellings[keys] = node.value
    elif isinstance(node, yaml.SequenceNode):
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


def _parse_tab_indented(text: str, path: str) -> Document:
    """Accept tabs where every usual tab width that parses gives the same settings."""
    readings = []
    widened = [_widen_tabs(text, width) for width in (2, 4, 8)]
    for candidate in widened:
        with suppress(yaml.YAMLError):
            readings.append(_parse(candidate, path))
    if readings and all(reading.data == readings[0].data for reading in readings):
        return readings[0]
    if not readings:
        try:
            _parse(widened[0], path)
        except yaml.YAMLError as error:
            raise _explain(error, text, path) from None
    line = next(n for n, row in enumerate(text.split("\n"), 1) if re.match(r" *\t", row))
    raise ConfigError(
        f"{path}, line {line}: tabs and spaces are mixed, so the nesting is ambiguous. "
        "Indent with spaces only."
    )


def _widen_tabs(text: str, width: int) -> str:
    return re.sub(r"(?m)^[ \t]+", lambda match: match[0].expandtabs(width), text)


def _explain(error: yaml.YAMLError, text: str, path: str) -> ConfigError:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        return ConfigError(f"{path}, line {line}: this is not plain text. Save it as UTF-8.")
    rows = text.split("\n")
    line = error.problem_mark.line + 1
    hint = "Check the indentation, colons, brackets and quotes here and just above."
    if "escape" in str(error.problem) or "escape" in str(error.context):
        hint = "Write a path with forward slashes, or in single quotes."
    elif "`" in str(error.problem):
        hint = "Remove the ``` lines that came with the pasted text."
    elif "another document" in str(error.problem):
        hint = "Remove this `---`: a config is one document."
    for number in range(max(line - 2, 1), min(line, len(rows)) + 1):
        if re.match(r"\s*[\w-]+(:[^\s]|\s*=)", rows[number - 1]):
            line, hint = number, "Write `key: value`, with a colon and then a space."
            break
    return ConfigError(f"{path}, line {line}: not valid YAML ({error.problem}). {hint}")
