"""Says which block each statement belongs to, and what its results and its layers are called.

A trace knows. For a bare graph, the names' prefixes and the repeated subgraphs tell.
"""

import heapq
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from neutral_train_convert.export import Export
from neutral_train_convert.graph import Node
from neutral_train_convert.origins import ROOT, Call, Origin, Output, Path
from neutral_train_convert.program import Layer, Program, Statement
from neutral_train_convert.writing.blocks import ACTIVATIONS, Group, Grouper
from neutral_train_convert.writing.folding import fold
from neutral_train_convert.writing.names import common_start

Calls = tuple[Call, ...]

_ROLE = re.compile(
    r"(^|[._])((?:[lr]\d+_)?[ih]2h_|deformable_conv_)?(weight|bias|gamma|beta|alpha|(running|moving)_(mean|var))$"
)
_LEVEL = re.compile(r"(.*?\d)_(?=[A-Za-z])")  # As "stage1_" and "unit2_" in "stage1_unit2_conv1".
_DEEPEST = 3
_FEWEST_LAYERS = 3  # That a prefix needs to become a block.


class Scopes:
    """Its `program` is the folded one."""

    def __init__(self, program: Program, export: Export) -> None:
        origins = export.origins
        self._export, self._origins = export, dict[Node, Origin]()
        last = Origin((ROOT,), 0, 0)
        for each in program.statements:
            last = self._origins[each.node] = origins.nodes.get(each.node.name, last)
        blocks = {node: origin.calls for node, origin in self._origins.items()}
        self.program, aliases = fold(program, blocks)
        self.kinds: dict[Path, str] = dict(origins.kinds)
        self.calls: dict[Statement, Calls] = {s: blocks[s.node] for s in self.program.statements}
        self.labels: dict[Statement, str] = {}  # For its layer, or else for its result.
        values = _values(program, aliases)
        self.variables: dict[Call, dict[str, str]] = defaultdict(dict)
        for call, names in origins.variables.items():
            for key in filter(values.__contains__, names):
                self.variables[call].setdefault(values[key], names[key])
        self.returned = {
            call: [values[key] for key in outputs if key in values]
            for call, outputs in origins.returned.items()
        }
        self._net = ""  # What all the names of an export start with.
        self._starts: dict[Call, int] = {}
        for origin in sorted(self._origins.values(), key=lambda each: each.order):
            for call in origin.calls:
                self._starts.setdefault(call, origin.order)
        bare: dict[Calls, list[Statement]] = defaultdict(list)
        for each, calls in self.calls.items():
            if calls[-1].path in origins.graphs or not origins.nodes:
                bare[calls].append(each)
            elif layer := self._weighted(each):
                self.labels[each] = self._label(layer, calls[-1].path)
        grouper = Grouper(self.program, self.labels)
        for calls, statements in bare.items():
            self._structure(calls, statements, grouper)

    def weight_path(self, weight: str) -> Path:
        """The block that holds a weight, and the weight's name in it."""
        name = self._export.known_as.get(weight, [weight])[0]
        *blocks, own = name.split(".")
        return (
            (*blocks, own)
            if blocks and tuple(blocks) in self.kinds
            else (name.removeprefix(self._net),)
        )

    def ordered(self, statements: Sequence[Statement], is_training: bool) -> list[Statement]:
        """Put them in the order in which their author wrote them, with each call's together."""
        makers = {str(value): n for n, each in enumerate(statements) for value in each.results}
        followers, waiting = defaultdict(list), Counter[int]()
        for n, each in enumerate(statements):
            earlier = {makers[name] for name in each.mentions() if name in makers}
            layer = self._weighted(each)
            if is_training and layer and any("running_" in role for role in layer.weights):
                makers[str(layer)] = n  # Its calls update the statistics, so they keep their order.
            waiting[n] = len(earlier)
            for other in earlier:
                followers[other].append(n)

        def rank(n: int) -> tuple[list[int], int]:
            calls, order, _ = self._origins[statements[n].node]
            return [*map(self._starts.__getitem__, calls), order], n

        ready, done = sorted(rank(n) for n, count in waiting.items() if not count), []
        while ready:
            _, n = heapq.heappop(ready)
            done.append(statements[n])
            for other in followers[n]:
                waiting[other] -= 1
                if not waiting[other]:
                    heapq.heappush(ready, rank(other))
        return done

    def _weighted(self, statement: Statement) -> Layer | None:
        layers = map(self.program.layers.get, statement.mentions())
        return next((layer for layer in layers if layer and layer.weights), None)

    def _label(self, layer: Layer, block: Path) -> str:
        """What a layer's weights are called together, within a block."""
        prefix = "".join(f"{name}." for name in block)
        known = (self._export.known_as.get(name, [name]) for name in layer.weights.values())
        names = [next((n for n in each if n.startswith(prefix)), each[0]) for each in known]
        words = [re.split("[._]", _ROLE.sub("", name.removeprefix(prefix))) for name in names]
        return "_".join(common_start(words))

    def _structure(self, calls: Calls, statements: list[Statement], grouper: Grouper) -> None:
        layers = {each: layer for each in statements if (layer := self._weighted(each))}
        labels = {each: each.node.name.removesuffix("_fwd") for each in statements}
        labels |= {each: self._label(layer, calls[-1].path) for each, layer in layers.items()}
        # Gluon starts an exported name with the net's class and a counter.
        names = {labels[each] for each in layers}
        net = re.match(r"[^_]*\d_", os.path.commonprefix(list(names)))  # noqa: RUF071
        self._net = net[0] if net and len(names) > 1 else ""
        labels = {each: label.removeprefix(self._net) for each, label in labels.items()}
        paths = self._prefixes(statements, labels, set(layers))
        for each, path in paths.items():
            self.labels[each] = labels[each].removeprefix("".join(f"{name}_" for name in path))
            if each not in layers and _is_counted(labels[each], each.node):
                self.labels[each] = _detections_part(each.node)
            for depth in range(1, len(path) + 1):
                inner = Call((*calls[-1].path, *path[:depth]), calls[-1].number)
                self.calls[each] += (inner,)
                self.kinds[inner.path] = _kind(path[depth - 1])
        runs = [list(run) for _, run in itertools.groupby(statements, paths.__getitem__)]
        numbers = itertools.count()

        def enter(group: Group) -> None:
            outer = self.calls[group.statements[0]][-1]
            # No block's name holds a dot, so the number keeps the paths apart.
            call = Call((*outer.path, f"{group.label}.{next(numbers)}"), outer.number)
            self.kinds[call.path] = group.kind
            for each in group.statements:
                self.calls[each] += (call,)
                self.labels[each] = ""  # Its class numbers the layers, alike in each instance.
            for inner in group.inner:
                enter(replace(inner, label="layers" if inner.inner else ""))

        for group in list(grouper.groups(runs, {each for each in paths if paths[each]})):
            enter(group)

    def _prefixes(
        self, statements: list[Statement], labels: dict[Statement, str], layers: set[Statement]
    ) -> dict[Statement, Path]:
        wanted = {each: tuple(_LEVEL.findall(labels[each])[:_DEEPEST]) for each in statements}
        names = {labels[each]: wanted[each] for each in layers}
        sizes = Counter(prefix for path in names.values() for prefix in _starts(path))

        def levels(words: Path) -> Iterator[str]:
            """A block that holds nothing but another is one with it."""
            start = 0
            for end, path in enumerate(_starts(words), 1):
                if sizes[path] < _FEWEST_LAYERS or "_".join(path) in names:
                    return
                inner = words[: end + 1]
                if inner == path or sizes[inner] < sizes[path] or "_".join(inner) in names:
                    yield "_".join(words[start:end])
                    start = end

        paths = {each: tuple(levels(wanted[each])) for each in statements}
        prefixed = (each for each in statements if paths[each])
        for run in [list(r) for _, r in itertools.groupby(prefixed, lambda each: paths[each][0])]:
            if layers.isdisjoint(run):  # It has strayed from its block.
                paths.update(dict.fromkeys(run, ()))
        # A sum or an activation that nobody named stays with the block whose results it takes.
        seen: dict[Path, set[str]] = defaultdict(set)
        before: Path = ()
        following = [statements[-1]]  # For each, the next one that has a place.
        for each in reversed(statements[:-1]):
            following.append(each if each in layers or paths[each] else following[-1])
        for each, named in zip(statements, reversed(following), strict=True):
            if not paths[each] and each not in layers:
                taken = set(each.mentions()) - self.program.layers.keys()
                closes = len(taken) > 1 or each.expression.startswith(ACTIVATIONS)
                for path in _starts(before):
                    if paths[named][: len(path)] == path or (closes and taken <= seen[path]):
                        paths[each] = path
            before = paths[each]
            for path in _starts(before):
                seen[path].update(each.mentions(), map(str, each.results))
        return paths


def _values(program: Program, aliases: Mapping[str, str]) -> dict[Output, str]:
    outputs: dict[str, dict[str, None]] = defaultdict(dict)
    for each in program.statements:  # What a node's own steps do not use up are its outputs.
        own = outputs[each.node.name]
        for name in each.mentions():
            own.pop(name, None)
        own.update(dict.fromkeys(map(str, each.results)))
    values = {(node, n): name for node, own in outputs.items() for n, name in enumerate(own)}
    values |= {(name, 0): str(v) for name, v in (program.inputs | program.weights).items()}
    return {key: aliases.get(name, name) for key, name in values.items()}


def _detections_part(node: Node) -> str:
    """What a slice holds, if it is of the rows that non-maximum suppression gives."""
    if node.op != "slice_axis" or node.attributes.get("axis") not in ("2", "-1"):
        return ""
    source = node.inputs[0][0]
    source = source.inputs[0][0] if source.op == "slice_axis" else source  # The best few.
    columns = {
        "id_index": ("-1", "ids"),
        "score_index": ("1", "scores"),
        "coord_start": ("2", "boxes"),
    }
    parts = {source.attributes.get(key, usual): word for key, (usual, word) in columns.items()}
    return parts.get(node.attributes.get("begin", ""), "") if "box_nms" in source.op else ""


def _kind(name: str) -> str:
    """As "unit" of "stage1_unit2". A letter or two say too little."""
    stem = name.rstrip("0123456789")
    last = stem.rpartition("_")[2]
    return last if len(last) > 2 else f"{stem.rpartition('_')[0]} block"


def _is_counted(name: str, node: Node) -> bool:
    """Whether MXNet made the name up, from the operator and a counter."""
    stem = name.replace("_", "").rstrip("0123456789")
    words = (node.op.replace("_", "").lower(), "plus", "minus", "mul", "div", "scalar", "relu")
    return name[-1:].isdigit() and stem.endswith(words)


def _starts(path: Path) -> Iterator[Path]:
    return (path[:depth] for depth in range(1, len(path) + 1))
