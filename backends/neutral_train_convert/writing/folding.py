"""Removes the detours that a graph without shapes forces on its authors.

Each fold gives the same values and gradients, for NaN, infinity and -0.0 too. So `x * 0` goes only
where nothing but its shape is read, and `x + 0` stays.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from neutral_train_convert.graph import Node
from neutral_train_convert.program import PLACEHOLDER, Branch, Program, Statement, renamed

_VALUE = r"_value\d+"
_NUMBER = r"-?\d[\d.]*(?:e[+-]?\d+)?"
_LENGTHS = r"[^()]*"
# Each of these has the shape of its one operand, and the first kind its type too.
_SAME_TYPE = re.compile(
    rf"torch\.(?:zeros|ones|full)_like\(({_VALUE})(?:, {_NUMBER})?\)|({_VALUE})\.detach\(\)"
)
_SAME_SHAPE = re.compile(rf"{_SAME_TYPE.pattern}|({_VALUE}) [*+-] {_NUMBER}")
_READS_TYPE = re.compile(
    rf"(?<=torch\.zeros_like\(){_VALUE}(?=\))|(?<=torch\.ones_like\(){_VALUE}(?=\))"
    rf"|\b{_VALUE}(?=\.dtype\b)"
)
_READS_SHAPE = re.compile(
    rf"\b{_VALUE}(?=\.(?:shape|ndim|device|numel)\b)"
    rf"|(?<=\.expand_as\(){_VALUE}(?=\))|(?<=\.reshape_as\(){_VALUE}(?=\))"
)
_RESHAPE = re.compile(rf"({_VALUE})\.reshape\(({_LENGTHS})\)")
_REARRANGED = re.compile(rf"({_VALUE})\.(reshape|flatten|unsqueeze)\(({_LENGTHS})\)")
_PERMUTE = re.compile(rf"({_VALUE})\.permute\((\d+(?:, \d+)*)\)")
_TRUTHS = re.compile(rf"\(({_VALUE} [<>=!]=? (?:{_VALUE}|{_NUMBER}))\)\.to\({_VALUE}\.dtype\)")
_CAST = re.compile(rf"\(?({_VALUE})\)?(\.(?:long|int|float|double|detach)\(\))")
_IDENTITY = re.compile(rf"({_VALUE})|torch\.cat\(\[({_VALUE})\], dim=-?\d+\)")
_FLOAT_IDENTITY = re.compile(rf"({_VALUE}) (?:\* 1|- 0)")


def fold(program: Program, blocks: Mapping[Node, Hashable]) -> tuple[Program, dict[str, str]]:
    """Return a simpler copy, and what stands for each value that was another's equal.

    Steps of different `blocks` are not merged, so that each block still does its own work.
    """
    folder = _Folder(program, blocks)
    shared = folder.fold(program.shared)
    branches = [
        Branch(folder.fold(each.statements), renamed(each.returned, folder.aliases))
        for each in program.branches
    ]
    wanted = {name for each in branches for name in PLACEHOLDER.findall(each.returned)}
    for section in (*(each.statements for each in branches), shared):
        section[:] = _needed(section, wanted)
    return replace(program, shared=shared, branches=branches), folder.aliases


def _needed(statements: list[Statement], wanted: set[str]) -> list[Statement]:
    needed = []
    for each in reversed(statements):
        if not wanted.isdisjoint(map(str, each.results)):
            needed.append(each)
            wanted.update(each.mentions())
    return needed[::-1]


def _operand(match: re.Match[str]) -> str:
    return next(filter(None, match.groups()))


class _Folder:
    def __init__(self, program: Program, blocks: Mapping[Node, Hashable]) -> None:
        self.aliases: dict[str, str] = {}
        self._blocks = blocks
        self._makers: dict[str, Statement] = {}
        values = [*program.inputs.values(), *program.weights.values()]
        values += [value for each in program.statements for value in each.results]
        self._floats = {str(value) for value in values if not value.is_integer}
        texts = [s.expression for s in program.statements] + [b.returned for b in program.branches]
        text = "\n".join(texts)
        uses = Counter(PLACEHOLDER.findall(text))
        as_truths = Counter(re.findall(rf"\b({_VALUE})\.bool\(\)", text))
        self._only_truths = {name for name, count in as_truths.items() if count == uses[name]}
        self._masks: set[str] = set()

    def fold(self, statements: Iterable[Statement]) -> list[Statement]:
        folded = []
        for each in statements:
            self._block = self._blocks.get(each.node)
            text = self._simplified(renamed(each.expression, self.aliases))
            folded.append(replace(each, expression=text))
            if len(each.results) == 1:
                name = str(each.results[0])
                self._makers[name] = folded[-1]
                if equal := self._equal_to(text):
                    self.aliases[name] = equal
                elif name in self._only_truths and (truths := _TRUTHS.fullmatch(text)):
                    folded[-1].expression = truths[1]
                    self._masks.add(name)
        return folded

    def _made_as(self, name: str, pattern: re.Pattern[str]) -> re.Match[str] | None:
        maker = self._makers.get(name)
        is_near = maker is not None and self._blocks.get(maker.node) == self._block
        return pattern.fullmatch(maker.expression) if maker and is_near else None

    def _source(self, name: str, pattern: re.Pattern[str]) -> str:
        for _ in range(8):  # Keeps the time linear.
            if not (match := self._made_as(name, pattern)):
                break
            name = _operand(match)
        return name

    def _simplified(self, text: str) -> str:
        text = _READS_TYPE.sub(lambda use: self._source(use[0], _SAME_TYPE), text)
        text = _READS_SHAPE.sub(lambda use: self._source(use[0], _SAME_SHAPE), text)
        text = re.sub(
            rf"\b({_VALUE})\.bool\(\)",
            lambda use: use[1] if use[1] in self._masks else use[0],
            text,
        )
        for step in (self._filled, self._chosen, self._reshaped, self._permuted):
            text = step(text) or text
        return text

    def _filled(self, text: str) -> str | None:
        scaled = re.fullmatch(rf"({_VALUE}) \* (-?\d{{1,4}})", text)  # Even a half holds it.
        ones = scaled and self._made_as(scaled[1], re.compile(rf"torch\.ones_like\(({_VALUE})\)"))
        if scaled and ones and ones[1] in self._floats:
            return f"torch.full_like({ones[1]}, {scaled[2]})"
        return None

    def _chosen(self, text: str) -> str | None:
        """`torch.where` takes a number in place of an array that is full of it."""
        choice = re.fullmatch(rf"torch\.where\((.+), ({_VALUE}), ({_VALUE})\)", text)
        if not choice or choice[2] not in self._floats:
            return None
        like = re.compile(rf"torch\.(?:zeros|full)_like\({choice[2]}(?:, ({_NUMBER}))?\)")
        full = self._made_as(choice[3], like)
        return full and f"torch.where({choice[1]}, {choice[2]}, {full[1] or 0})"

    def _reshaped(self, text: str) -> str | None:
        last = _RESHAPE.fullmatch(text)
        first = last and self._made_as(last[1], _REARRANGED)
        if not last or not first:
            return None
        lengths = last[2]
        if first[2] == "reshape" and "*" not in first[3]:
            for axis, length in enumerate(first[3].split(", ")):
                if re.fullmatch(rf"\d+|{_VALUE}\.shape\[\d+\]", length):
                    lengths = lengths.replace(f"{last[1]}.shape[{axis}]", length)
        return None if last[1] in PLACEHOLDER.findall(lengths) else f"{first[1]}.reshape({lengths})"

    def _permuted(self, text: str) -> str | None:
        if not (last := _PERMUTE.fullmatch(text)):
            return None
        name, axes = last[1], [int(axis) for axis in last[2].split(",")]
        if sorted(axes) != list(range(len(axes))):
            return None
        first = self._made_as(name, _PERMUTE)
        if first and len(earlier := first[2].split(",")) == len(axes):
            name, axes = first[1], [int(earlier[axis]) for axis in axes]
        return name if axes == list(range(len(axes))) else f"{name}.permute({str(axes)[1:-1]})"

    def _equal_to(self, text: str) -> str | None:
        if same := _IDENTITY.fullmatch(text):
            return _operand(same)
        if (same := _FLOAT_IDENTITY.fullmatch(text)) and same[1] in self._floats:
            return same[1]
        again = _CAST.fullmatch(text)
        before = again and self._made_as(again[1], _CAST)
        return again[1] if again and before and before[2] == again[2] else None
