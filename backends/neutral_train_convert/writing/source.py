"""Writes a program as a Python module, and says where each of the graph's weights lives in it."""

import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from neutral_train.errors import ConversionError
from neutral_train.utils.checks import listing
from neutral_train_convert.export import Export
from neutral_train_convert.program import Layer, Program
from neutral_train_convert.writing.constructors import (
    CLASS_NAME,
    Classes,
    access,
    assignment,
    path_of,
)
from neutral_train_convert.writing.formatting import INDENT, lines_of, parse
from neutral_train_convert.writing.modules import Member, build_tree
from neutral_train_convert.writing.scopes import Scopes

__all__ = ["CLASS_NAME", "Source", "write_source"]

_IMPORTS = {
    "torch": "import torch",
    "nn": "from torch import nn",
    "F": "from torch.nn import functional as F",
}


class Source(NamedTuple):
    code: str
    places: dict[str, list[str]]  # The module's names for each of the graph's weights.
    fixed: dict[str, float]  # Its weights that have no counterpart, and stay at a constant.


def write_source(program: Program, export: Export) -> Source:
    """The program is left as it is."""
    root, meanings = build_tree(Scopes(program, export))
    helpers = {helper.__name__: helper for helper in program.helpers}
    *classes, (init, methods) = Classes(root, meanings, export, helpers).definitions()
    weights = _Weights(root, export)
    classes.append(([*init, *weights.ties(), *weights.freezing()], methods))
    parts = [textwrap.dedent(inspect.getsource(helper)).rstrip() for helper in program.helpers]
    parts += ["\n".join([*head, *[""] * (len(head) > 1), *rest]).rstrip() for head, rest in classes]
    body = "\n\n\n".join(parts)
    imports = [line for name, line in _IMPORTS.items() if re.search(rf"(?<![\w.]){name}\.\w", body)]
    return Source("\n".join(imports) + f"\n\n\n{body}\n", dict(weights.places), weights.fixed)


class _Weights:
    """What is tied or frozen is said once, by the model, so that its blocks can share classes."""

    def __init__(self, root: Member, export: Export) -> None:
        self._root, self._still = root, export.frozen | export.constants
        self.places: dict[str, list[str]] = defaultdict(list)
        self.fixed: dict[str, float] = {}
        self._layers: dict[Layer, list[str]] = defaultdict(list)
        for member in root.walk():
            if member.weight:
                self.places[member.weight].append(path_of(member))
            elif (layer := member.layer) and layer.weights:
                self._layers[layer].append(path_of(member))
                for own, weight in layer.weights.items():
                    self.places[weight].append(path_of(member, own))
            if member.layer:
                self.fixed |= {path_of(member, own): v for own, v in member.layer.fixed.items()}

    def ties(self) -> Iterator[str]:
        holders: dict[str, list[str]] = defaultdict(list)
        for layer, (path, *again) in self._layers.items():
            for other in again:
                yield from assignment(other, access(path))
            for own, weight in layer.weights.items():
                holders[weight].append(f"{path}.{own}")
        for weight, (first, *others) in holders.items():
            if others and _is_a_statistic(first):
                raise ConversionError(
                    f"{listing([first, *others])} share the statistics {weight!r}, but differ in "
                    "their settings. Give each BatchNorm statistics of its own."
                )
            for other in others:
                yield from assignment(other, access(first))

    def freezing(self) -> Iterator[str]:
        frozen = [access(path) for m in self._root.members.values() for path in self._frozen(m)[0]]
        if len(frozen) > 2:
            yield from lines_of("for frozen in ", parse(f"[{', '.join(frozen)}]"), 2, ":")
            yield f"{3 * INDENT}frozen.requires_grad_(False)"
        else:
            yield from (f"{2 * INDENT}{each}.requires_grad_(False)" for each in frozen)

    def _frozen(self, member: Member) -> tuple[list[str], bool]:
        """Return the largest parts that are frozen, and whether anything is left to train."""
        if member.weight:  # Its declaration says so itself.
            return [], member.weight not in self._still
        if layer := member.layer:
            own = {k: name for k, name in layer.weights.items() if not _is_a_statistic(k)}
            still = [key for key, name in own.items() if name in self._still]
            paths = [path_of(member, key) for key in (*still, *layer.fixed)]
            trains = len(still) < len(own)
        else:
            parts = [self._frozen(each) for each in member.members.values()]
            paths, trains = [p for own, _ in parts for p in own], any(t for _, t in parts)
        return [path_of(member)] if paths and not trains else paths, trains


def _is_a_statistic(path: str) -> bool:
    return path.rpartition(".")[2].startswith("running_")
