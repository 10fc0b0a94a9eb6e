"""Finds the subgraphs that repeat, so that each kind becomes one class."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from neutral_train_convert.program import PLACEHOLDER, Layer, Program, Statement

_LONGEST = 150  # Statements.
ACTIVATIONS = ("F.relu(", "F.leaky_relu(")


@dataclass(eq=False)
class Subgraph:
    """Statements that take one tensor, fork, and give one tensor."""

    statements: Sequence[Statement]
    input: str
    layers: list[Layer]
    module: Layer = field(default_factory=lambda: Layer(nn.Module, {}, {}, {}))

    def pattern(self) -> Any:
        """Equal for subgraphs that differ in their layers' arguments alone."""
        text = "\n".join(f"{list(map(str, s.results))} {s.expression}" for s in self.statements)
        numbers = {name: n for n, name in enumerate(dict.fromkeys(PLACEHOLDER.findall(text)))}
        kinds = tuple((layer.kind, *layer.arguments) for layer in self.layers)
        return PLACEHOLDER.sub(lambda match: f"<{numbers[match[0]]}>", text), kinds


def extract_repeated(program: Program) -> list[list[Subgraph]]:
    """Replace each repeated subgraph by a call of its `module`. Return them by kind."""
    sections = [program.shared, *(branch.statements for branch in program.branches)]
    search = _Search(program)
    found = [[search.subgraph_at(section, n) for n in range(len(section))] for section in sections]
    patterns = {each: each.pattern() for section in found for each in section if each}
    counts = Counter(patterns.values())
    kinds: dict[Any, list[Subgraph]] = defaultdict(list)
    for candidates in found:
        start = 0
        while start < len(candidates):
            subgraph = candidates[start]
            if subgraph is not None and counts[patterns[subgraph]] > 1:
                kinds[patterns[subgraph]].append(subgraph)
                start += len(subgraph.statements) - 1
            start += 1
    repeated = [subgraphs for subgraphs in kinds.values() if len(subgraphs) > 1]
    for subgraph in (each for subgraphs in repeated for each in subgraphs):
        first, last = subgraph.statements[0], subgraph.statements[-1]
        section = next(each for each in sections if first in each)
        call = Statement(last.results, f"{subgraph.module}({subgraph.input})", last.node)
        section[section.index(first) : section.index(last) + 1] = [call]
    return repeated


class _Search:
    def __init__(self, program: Program) -> None:
        self._layers = program.layers
        self._places = {each: n for n, each in enumerate(program.statements)}
        self._last_use: dict[str, float] = {}
        uses: Counter[str] = Counter()
        for statement, place in self._places.items():
            self._last_use.update(dict.fromkeys(statement.mentions(), place))
            uses.update(statement.mentions())
        for branch in program.branches:
            self._last_use.update(dict.fromkeys(PLACEHOLDER.findall(branch.returned), math.inf))
        holders = Counter(
            name for layer in self._layers.values() for name in layer.weights.values()
        )
        holders.update(
            name for name, value in program.weights.items() if str(value) in self._last_use
        )
        # What is used in several places stays on the model itself.
        self._pinned = {str(value) for value in program.weights.values()} | {
            name
            for name, layer in self._layers.items()
            if uses[name] > 1 or any(holders[weight] > 1 for weight in layer.weights.values())
        }

    def subgraph_at(self, section: Sequence[Statement], start: int) -> Subgraph | None:
        taken = {name for name in section[start].mentions() if name not in self._layers}
        if len(taken) != 1:
            return None
        [entry], inside = taken, set(taken)
        for end in range(start, min(len(section), start + _LONGEST)):
            statement = section[end]
            mentions = set(statement.mentions())
            if mentions & self._pinned or mentions - inside - self._layers.keys():
                return None
            inside.update(map(str, statement.results))
            needed = {n for n in inside if self._last_use.get(n, -1) > self._places[statement]}
            if needed == set(map(str, statement.results)) and len(statement.results) == 1:
                return self._subgraph(section, start, end, entry) if end > start else None
        return None

    def _subgraph(
        self, section: Sequence[Statement], start: int, end: int, entry: str
    ) -> Subgraph | None:
        result = str(section[end].results[0])
        for following in section[end + 1 : end + 2]:
            is_only_user = self._last_use[result] == self._places[following]
            end += following.expression.startswith(ACTIVATIONS) and is_only_user
        statements = section[start : end + 1]
        layers = [
            self._layers[n] for each in statements for n in each.mentions() if n in self._layers
        ]
        return Subgraph(statements, entry, layers) if len(layers) > 1 else None
