"""Watches a trace, to learn which block made each node, in what scope and under what name."""

import inspect
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest.mock import patch

from mxnet import AttrScope, autograd, gluon, sym

from neutral_train_convert.mxnet_graphs.autograd_scopes import Scope, present_scope, with_scopes
from neutral_train_convert.origins import ROOT, Call, Origin, Origins, Output, Path
from neutral_train_mxnet.blocks import Block, walk

_MARK = "__origin__"
_LONGEST_LIST = 32  # A longer one is not searched again at every operator.


@dataclass
class _Running:
    block: Block
    calls: tuple[Call, ...]
    scope: Scope | None  # That in which a hybridized block around it, or itself, was called.
    frames: dict[FrameType, None] = field(default_factory=dict)
    seen: dict[int, sym.Symbol] = field(default_factory=dict)  # Held, so that no id is reused.


@contextmanager
def watching(model: Block, origins: Origins) -> Iterator["Watcher"]:
    watcher = Watcher(model, origins)
    with ExitStack() as stack:
        for block in {id(block): block for _, block in walk(model)}.values():
            stack.callback(block.register_forward_pre_hook(watcher.enter).detach)
            stack.callback(block.register_forward_hook(watcher.leave).detach)
        stack.enter_context(patch.object(autograd.Function, "__call__", _refuse_function))
        yield stack.enter_context(watcher)


def _refuse_function(function: autograd.Function, *inputs: Any) -> None:
    """MXNet would take the symbols for arrays, and crash."""
    raise TypeError(f"{type(function).__name__} is an autograd.Function, whose code is Python")


class Watcher(AttrScope):
    """Marks each new operator with a number, since Gluon's names for them repeat."""

    def __init__(self, model: Block, origins: Origins) -> None:
        super().__init__()
        self._origins, self._is_training = origins, bool(autograd.is_training())
        self._paths: dict[int, list[Path]] = defaultdict(list)
        for prefix, block in walk(model):
            path = tuple(prefix.split(".")[:-1])
            self._paths[id(block)].append(path)
            origins.kinds[path] = type(block).__name__
        self._running: list[_Running] = []
        self._outer = present_scope()
        self._scopes: dict[str, Scope] = {}  # By a node's mark, or its name in a SymbolBlock.
        self._counts: Counter[Path] = Counter()
        self._order = itertools.count(
            max((each.order + 1 for each in origins.nodes.values()), default=0)
        )
        self._marked: list[Origin] = []
        self._in_graphs: dict[str, Origin] = {}  # A SymbolBlock copies its nodes, unmarked.
        self._variables: dict[Call, dict[Output, str]] = defaultdict(dict)
        self._returned: dict[tuple[Call, bool], list[Output]] = {}

    def enter(self, block: Block, _: Any) -> None:
        calls: tuple[Call, ...] = (ROOT,)
        if self._running:
            self._look()
            calls = self._running[-1].calls
            outer = calls[-1].path
            # What a block calls without being its parent counts as its own code.
            below = (p for p in self._paths[id(block)] if p[: len(outer)] == outer != p)
            if path := next(below, None):
                calls = (*calls, Call(path, self._counts[path]))
                self._counts[path] += 1
        around = self._running[-1].scope if self._running else None
        own = present_scope() if getattr(block, "_active", False) else None
        self._running.append(_Running(block, calls, around or own))
        if isinstance(block, gluon.SymbolBlock):
            self._origins.graphs.add(calls[-1].path)
            for node in json.loads(block._cached_graph[1].tojson())["nodes"]:
                self._in_graphs.setdefault(node["name"], Origin(calls, next(self._order), 0))
                self._scopes[node["name"]] = self._running[-1].scope or present_scope()

    def leave(self, block: Block, _: Any, output: Any) -> None:
        while self._running:  # A child that raised never left.
            done = self._running.pop()
            for frame in done.frames:
                self._read_variables(done, frame)
            if done.block is block:
                self._returned[done.calls[-1], self._is_training] = list(_outputs(output))
                break

    def get(self, attr: Any) -> Any:
        """MXNet asks for the attributes of each new node."""
        attributes, caller = super().get(attr), inspect.currentframe()
        maker = caller.f_back.f_code.co_name if caller and caller.f_back else ""
        # A parameter keeps its variable, and a custom operator gets all attributes as arguments.
        if not self._running or maker in ("var", "Custom"):
            return attributes
        self._marked.append(Origin(self._running[-1].calls, next(self._order), self._look()))
        mark = str(len(self._marked) - 1)
        self._scopes[f"#{mark}"] = self._running[-1].scope or present_scope()
        return {**attributes, _MARK: mark}

    def _look(self) -> int:
        """Read the variables of the running block's code, and return the line that it is on."""
        running, frame, line = self._running[-1], inspect.currentframe(), 0
        while frame := frame and frame.f_back:
            module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
            if frame.f_code is gluon.Block.__call__.__code__:
                if frame.f_locals["self"] is running.block:
                    break
            elif name[0] == "<":  # A comprehension's variable stands for one item after another.
                continue
            elif name == "hybrid_forward" or not module.startswith(("mxnet.", __name__)):
                running.frames[frame], line = None, line or frame.f_lineno
                self._read_variables(running, frame)
        return line

    def _read_variables(self, running: _Running, frame: FrameType) -> None:
        for name, held in frame.f_locals.items():
            is_short_list = type(held) in (list, tuple) and len(held) <= _LONGEST_LIST
            for n, each in enumerate(held if is_short_list else [held]):
                if isinstance(each, sym.Symbol) and id(each) not in running.seen:
                    running.seen[id(each)] = each
                    label = f"{name}[{n}]" if is_short_list else name
                    for key in _outputs(each):
                        self._variables[running.calls[-1]].setdefault(key, label)

    def unmarked(self, text: str) -> str:
        """Move the marks from a graph to the origins. Nodes that differ get different names."""
        graph, known, names = json.loads(text), self._origins.nodes, {}
        repeats: Counter[str] = Counter()
        scopes = {}
        for number, node in enumerate(graph["nodes"]):
            mark, name = node.get("attrs", {}).pop(_MARK, None), node["name"]
            scope = self._scopes.get(f"#{mark}" if mark else name, self._outer)
            if scope != self._outer and node["op"] != "null":
                scopes[number] = scope
            if node["op"] == "null":
                names[name] = name
            elif origin := self._marked[int(mark)] if mark else self._in_graphs.get(name):
                while True:
                    repeats[name] += 1
                    node["name"] = name + f"#{repeats[name]}" * (repeats[name] > 1)
                    first = known.setdefault(node["name"], origin)
                    if (first.calls, first.line) == (origin.calls, origin.line):
                        break
                names[f"#{mark}" if mark else name] = node["name"]
        for call, variables in self._variables.items():
            kept = self._origins.variables.setdefault(call, {})
            for (key, output), variable in variables.items():
                if key in names:
                    kept.setdefault((names[key], output), variable)
        for when, outputs in self._returned.items():
            self._origins.returned[when] = [(names[key], n) for key, n in outputs if key in names]
        return json.dumps(with_scopes(graph, self._outer, scopes), indent=2)


def _outputs(symbol: Any) -> Iterator[Output]:
    """Yield the mark, or else the name, of the node behind a symbol, with each output's number."""
    if isinstance(symbol, (list, tuple)):
        yield from itertools.chain.from_iterable(map(_outputs, symbol))
    elif isinstance(symbol, sym.Symbol) and symbol.name is not None:  # A group has none.
        mark = symbol.attr(_MARK)
        for output in symbol.list_outputs():
            if match := re.fullmatch(r"(?:_output(\d*))?", output.removeprefix(symbol.name)):
                yield f"#{mark}" if mark else symbol.name, int(match[1] or 0)
