"""Runs what the rules wrote in PyTorch, one node at a time, without the writer of source code."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from neutral_train_convert.export import Export
from neutral_train_convert.graph import Edge, Graph, Node
from neutral_train_convert.program import PLACEHOLDER, Layer, Statement
from neutral_train_convert.translate import Written, apply_rules

Key = str | Edge  # An array of a graph: a variable's name, or an operator's output.
Arrays = Mapping[Key, torch.Tensor]


def key_of(edge: Edge) -> Key:
    return edge[0].name if edge[0].is_variable else edge


class Code(nn.Module):
    """A node's statements with their layers. Nodes that differ in their arrays alone share one."""

    def __init__(self, text: str, layers: Sequence[Layer], names: Mapping[str, Any]) -> None:
        super().__init__()
        self._text, self._recipes, self._names = text, layers, names
        self.layers = nn.ModuleList()

    @cached_property
    def _compiled(self) -> CodeType:
        return compile(self._text, "<rule>", "exec")

    def forward(self, *values: torch.Tensor) -> list[torch.Tensor]:
        scope = {**self._names, "self": self, "_values": values, "_layers": self.layers}
        exec(self._compiled, scope)
        return list(scope["_results"])

    def run(
        self,
        values: Sequence[torch.Tensor],
        weights: Mapping[str, torch.Tensor],
        training: bool,
        float_type: torch.dtype,
    ) -> list[torch.Tensor]:
        own = {
            name: t.detach().to(float_type if t.is_floating_point() else t.dtype, copy=True)
            for name, t in (*self.named_parameters(), *self.named_buffers())
            if name not in weights
        }
        self.train(training)
        results: list[torch.Tensor] = torch.func.functional_call(
            self, {**own, **weights}, tuple(values), tie_weights=False
        )
        return results

    def built(self) -> "Code":
        for recipe in self._recipes[len(self.layers) :]:
            with torch.random.fork_rng(devices=[]):
                layer = recipe.kind(**recipe.arguments)
            for name, tensor in layer.state_dict(keep_vars=True).items():
                if name in recipe.fixed:
                    nn.init.constant_(tensor, recipe.fixed[name])
                elif name in recipe.weights:  # Each call brings its own, so free the memory.
                    tensor.data = tensor.new_zeros(()).expand_as(tensor)
            self.layers.append(layer)
        return self


@dataclass(eq=False)
class Step:
    node: Node
    code: Code
    values: list[Key]  # What the statements mention.
    weights: dict[str, str]  # The graph's names, by their paths in `code`.
    outputs: list[Edge]  # Those in use.

    @property
    def reads(self) -> list[Key]:
        return list(dict.fromkeys([*self.values, *self.weights.values()]))

    @property
    def statistics(self) -> dict[str, str]:
        """The weights that training updates without a gradient."""
        return {path: name for path, name in self.weights.items() if ".running_" in path}

    def run(self, arrays: Arrays, training: bool, float_type: torch.dtype) -> list[torch.Tensor]:
        weights = {path: arrays[name] for path, name in self.weights.items()}
        return self.code.built().run(
            [arrays[key] for key in self.values], weights, training, float_type
        )


@dataclass(eq=False)
class Plan:
    """One graph as steps. A node whose outputs no rule reads has none."""

    text: str
    graph: Graph
    steps: list[Step]

    def run(self, given: Arrays, training: bool, float_type: torch.dtype) -> list[torch.Tensor]:
        arrays, heads = dict(given), [key_of(edge) for edge in self.graph.outputs]
        last_reader = {key: step for step in self.steps for key in step.reads}
        for step in self.steps:
            arrays.update(zip(step.outputs, step.run(arrays, training, float_type), strict=True))
            for key in step.reads:
                if last_reader[key] is step and key not in heads:
                    del arrays[key]
        return [arrays[key] for key in heads]


def plans(export: Export) -> dict[bool, Plan]:
    """By whether they are for training."""
    written = apply_rules(export)
    planner = _Planner(written)
    pairs = zip(export.graphs.items(), written.graphs, strict=True)
    made = {mode: Plan(text, graph, planner.steps(graph)) for (mode, text), graph in pairs}
    first = next(iter(made.values()))
    return {True: made.get("train", first), False: made.get("eval", first)}


class _Planner:
    def __init__(self, written: Written) -> None:
        self._written, self._codes = written, dict[str, Code]()
        self._keys: dict[str, Key] = {}
        for node, values in written.outputs.items():
            for n, value in enumerate(values):
                self._keys.setdefault(str(value), key_of((node, n)))
        self._makers = {str(v): each for each in written.statements for v in each.results}
        self._order = {each: n for n, each in enumerate(written.statements)}
        self._names = {"torch": torch, "nn": nn, "F": F, "inf": math.inf, "nan": math.nan}
        self._names |= {helper.__name__: helper for helper in written.helpers}

    def steps(self, graph: Graph) -> list[Step]:
        read: set[Key] = set(graph.outputs)
        steps = []
        for node, values in reversed(self._written.outputs.items()):
            used = [(node, n) for n in range(len(values)) if (node, n) in read]
            if used and not node.is_variable:
                steps.append(self._step(node, used))
                read.update(steps[-1].values)
        return steps[::-1]

    def _step(self, node: Node, used: list[Edge]) -> Step:
        outputs, layers = self._written.outputs, self._written.layers
        # A rule may hand an input on, so one value can stand for several edges.
        inputs = {str(outputs[n][k]): key_of((n, k)) for n, k in node.inputs if k < len(outputs[n])}
        results = [str(outputs[node][n]) for _, n in used]
        statements = sorted(set(self._needed(results, node)), key=self._order.__getitem__)
        lines = [f"{', '.join(map(str, s.results))} = {s.expression}" for s in statements]
        text = "\n".join([*lines, f"_results = [{', '.join(results)}]"])
        made = {str(value) for each in statements for value in each.results}
        names = list(dict.fromkeys(PLACEHOLDER.findall(text)))
        own = [name for name in names if name in layers]
        taken = [name for name in names if name not in layers and name not in made]
        spelling = {name: f"_step{n}" for n, name in enumerate(names)}
        spelling |= {name: f"_layers[{n}]" for n, name in enumerate(own)}
        spelling |= {name: f"_values[{n}]" for n, name in enumerate(taken)}
        text = PLACEHOLDER.sub(lambda match: spelling[match[0]], text)
        recipes = [layers[name] for name in own]
        kinds = [(id(each.kind), each.arguments, each.fixed, *each.weights) for each in recipes]
        if (identity := f"{text}{kinds}") not in self._codes:
            self._codes[identity] = Code(text, recipes, self._names)
        weights = {
            f"layers.{n}.{role}": name
            for n, layer in enumerate(recipes)
            for role, name in layer.weights.items()
        }
        values = [inputs.get(name) or self._keys[name] for name in taken]
        return Step(node, self._codes[identity], values, weights, used)

    def _needed(self, names: Iterable[str], node: Node) -> Iterator[Statement]:
        """Yield the statements for `names`, back to the outputs of other nodes."""
        for name in names:
            if (each := self._makers.get(name)) and (each.node is node or name not in self._keys):
                yield each
                yield from self._needed(set(each.mentions()), node)
