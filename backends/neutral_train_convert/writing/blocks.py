"""Finds blocks in a graph that names none: subgraphs that repeat, and plain chains of layers."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from neutral_train_convert.program import PLACEHOLDER, Layer, Program, Statement
from neutral_train_convert.writing.names import common_start, kind_word

_LONGEST = 150  # Statements.
_SHORTEST_CHAIN = 3
_COUNTED = re.compile(r"(conv(olution)?|batchnorm|dense|fullyconnected)\d+")  # By MXNet itself.
ACTIVATIONS = ("F.relu(", "F.leaky_relu(")
CHAIN = "Sequential"

Run = Sequence[Statement]


@dataclass(eq=False)
class Group:
    """Statements that take one tensor and give one tensor."""

    statements: Run
    label: str
    kind: str
    inner: list["Group"] = field(default_factory=list)


class Grouper:
    def __init__(self, program: Program, labels: Mapping[Statement, str]) -> None:
        self._layers, self._labels = program.layers, labels
        self._places = {each: n for n, each in enumerate(program.statements)}
        sections = [program.shared, *(branch.statements for branch in program.branches)]
        self._sections = {each: n for n, section in enumerate(sections) for each in section}
        self._last_use: dict[str, float] = {}
        self._uses: Counter[str] = Counter()
        for statement, place in self._places.items():
            self._last_use.update(dict.fromkeys(statement.mentions(), place))
            self._uses.update(statement.mentions())
        for branch in program.branches:
            self._last_use.update(dict.fromkeys(PLACEHOLDER.findall(branch.returned), math.inf))
            self._uses.update(PLACEHOLDER.findall(branch.returned))
        # What is used in several places stays where all of them reach it.
        self._pinned = {str(value) for value in program.weights.values()}
        self._pinned |= {name for name in self._layers if self._uses[name] > 1}

    def groups(self, runs: Sequence[Run], in_blocks: Container[Statement]) -> Iterator[Group]:
        """No group reaches beyond its run. A block that has one fork is left as it is."""
        runs = [list(r) for run in runs for _, r in itertools.groupby(run, self._sections.get)]
        found = [[self._fork_at(run, n) for n in range(len(run))] for run in runs]
        patterns = {each: self._pattern(each) for run in found for each in run if each}
        counts = Counter(patterns.values())
        for run, forks in zip(runs, found, strict=True):
            repeated = [each if each and counts[patterns[each]] > 1 else None for each in forks]
            is_one = run[0] in in_blocks and sum(map(bool, repeated)) == 1
            yield from self._within(run, [None] * len(run) if is_one else repeated)

    def _within(self, run: Run, forks: Sequence[Group | None]) -> Iterator[Group]:
        groups, start = [], 0
        while start < len(run):
            group = forks[start]
            if group and group.kind == "BranchingBlock":
                group.inner = list(self._within(group.statements, [None] * len(group.statements)))
            if not (group := group or self._unit_at(run, start)):
                start += 1
                continue
            groups.append(group)
            start += len(group.statements)
        chains: list[list[Group]] = []
        for group in groups:
            last = chains[-1][-1] if chains else None
            is_nameless = last and all(each.label in ("", "block") for each in (last, group))
            if last and is_nameless and self._feeds(last.statements[-1], group):
                chains[-1].append(group)
            else:
                chains.append([group])
        for chain in chains:
            statements = [each for group in chain for each in group.statements]
            if len(chain) >= _SHORTEST_CHAIN:
                yield Group(statements, "layers", CHAIN, chain)
            else:
                yield from chain

    def _feeds(self, statement: Statement, group: Group) -> bool:
        result, (first, *_, last) = str(statement.results[0]), group.statements
        is_next = self._places[first] == self._places[statement] + 1 and result in first.mentions()
        return is_next and self._last_use[result] <= self._places[last]

    def _layers_of(self, statements: Run) -> list[Layer]:
        return [self._layers[n] for s in statements for n in s.mentions() if n in self._layers]

    def _pattern(self, group: Group) -> Any:
        """Equal for subgraphs that differ in their layers' arguments alone."""
        text = "\n".join(f"{list(map(str, s.results))} {s.expression}" for s in group.statements)
        numbers = {name: n for n, name in enumerate(dict.fromkeys(PLACEHOLDER.findall(text)))}
        kinds = tuple((each.kind, *each.arguments) for each in self._layers_of(group.statements))
        return PLACEHOLDER.sub(lambda match: f"<{numbers[match[0]]}>", text), kinds

    def _unit_at(self, run: Run, start: int) -> Group | None:
        """A convolution, its normalisation and its activation, if they have one name or none."""
        first, *rest = run[start : start + 3]
        unit = [first]
        for each in rest:
            result = str(unit[-1].results[0])
            if self._uses[result] != 1 or result not in each.mentions():
                break
            unit += [each] * (len(unit) == 1 or each.expression.startswith(ACTIVATIONS))
        calls = [re.fullmatch(r"(_layer\d+)\(_value\d+\)", each.expression) for each in unit[:2]]
        names = [call[1] for call in calls if call and call[1] not in self._pinned]
        if [kind_word(self._layers[name].kind) for name in names] != ["conv", "bn"]:
            return None
        conv, norm = (self._labels[each] for each in unit[:2])
        if _COUNTED.fullmatch(conv) and _COUNTED.fullmatch(norm):
            return Group(unit, "", CHAIN)
        stem = conv.removesuffix("_conv").removesuffix("_conv2d")
        return Group(unit, stem, CHAIN) if stem and stem in norm else None

    def _fork_at(self, run: Run, start: int) -> Group | None:
        taken = {name for name in run[start].mentions() if name not in self._layers}
        if len(taken) != 1:
            return None
        needed = set(taken)
        for end in range(start, min(len(run), start + _LONGEST)):
            statement = run[end]
            mentions = set(statement.mentions())
            if mentions & self._pinned or any(n not in self._layers for n in mentions - needed):
                return None
            results = set(map(str, statement.results))
            place = self._places[statement]
            needed = {name for name in needed | results if self._last_use.get(name, -1) > place}
            if needed == results and len(results) == 1:
                return self._fork(run, start, end) if end > start else None
        return None

    def _fork(self, run: Run, start: int, end: int) -> Group | None:
        result = str(run[end].results[0])
        for following in run[end + 1 : end + 2]:
            is_only_user = self._last_use[result] == self._places[following]
            end += following.expression.startswith(ACTIVATIONS) and is_only_user
        statements = run[start : end + 1]
        if len(self._layers_of(statements)) < 2:
            return None
        words = {"add": "Residual", "Plus": "Residual", "Concat": "Branching", "mul": "Gated"}
        kinds = (each.node.op for each in reversed(statements) if len(each.node.inputs) > 1)
        word = next((w for kind in kinds for part, w in words.items() if part in kind), "Repeated")
        labels = [self._labels[each].split("_") for each in statements if self._layers_of([each])]
        return Group(statements, "_".join(common_start(labels)) or "block", f"{word}Block")
