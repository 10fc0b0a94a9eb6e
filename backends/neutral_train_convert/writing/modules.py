"""Turns a flat program into a tree of modules, each with the steps of its `forward`.

A block gets a `forward` if all its calls do the same. Otherwise its steps stay with its caller,
which reaches into it for the layers. So the result is right whatever the scopes say.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from neutral_train_convert.origins import ROOT, Call, Path
from neutral_train_convert.program import PLACEHOLDER, Layer, Statement, new_placeholder, renamed
from neutral_train_convert.writing.blocks import CHAIN
from neutral_train_convert.writing.scopes import Calls, Scopes

_AS_LAYERS: dict[str, tuple[type, str]] = {  # With the name of the argument, if there is one.
    r"F\.relu\(x\)": (nn.ReLU, ""),
    r"F\.leaky_relu\(x, ([\d.e-]+)\)": (nn.LeakyReLU, "negative_slope"),
    r"F\.elu\(x, ([\d.e-]+)\)": (nn.ELU, "alpha"),
    r"F\.selu\(x\)": (nn.SELU, ""),
    r"F\.gelu\(x\)": (nn.GELU, ""),
    r"F\.softplus\(x\)": (nn.Softplus, ""),
    r"torch\.sigmoid\(x\)": (nn.Sigmoid, ""),
    r"torch\.tanh\(x\)": (nn.Tanh, ""),
    r"x\.flatten\(1\)": (nn.Flatten, ""),
}
_ON_ITS_DEVICE = re.compile(r"\b(_value\d+)\.device\b")
_INPUT = "_value001"  # A body's first parameter.


@dataclass(frozen=True)
class Step:
    results: tuple[str, ...]
    expression: str
    calls: Calls = field(default=(), compare=False)

    def mentions(self) -> list[str]:
        return PLACEHOLDER.findall(self.expression)


@dataclass
class Body:
    """What a module does in one mode. Its values are numbered afresh, so equal code is equal."""

    parameters: list[str]
    steps: list[Step]
    returned: str
    names: dict[str, str] = field(default_factory=dict, compare=False)  # The author's.
    hints: dict[str, str] = field(default_factory=dict, compare=False)  # The graph's.


@dataclass(eq=False)
class Member:
    """A layer, a weight that no layer holds, or a module with members of its own."""

    label: str
    parent: "Member | None" = None
    kind: str = ""
    layer: Layer | None = None
    weight: str | None = None
    members: dict[Hashable, "Member"] = field(default_factory=dict)
    bodies: list[Body] = field(default_factory=list)  # One, or training's and evaluation's.
    is_chain: bool = False
    name: str = ""  # In its parent: an attribute, or an index.
    placeholder: str = field(default_factory=lambda: new_placeholder("layer"))

    def walk(self) -> Iterator["Member"]:
        """Yield each member before its parent."""
        for each in self.members.values():
            yield from each.walk()
        yield self

    def route(self, start: "Member | None" = None) -> list["Member"]:
        """The members that lead here from `start`, or from the root."""
        return [] if self is start or not self.parent else [*self.parent.route(start), self]


def build_tree(scopes: Scopes) -> tuple[Member, dict[str, tuple[Member, str]]]:
    """Return the root, and for each placeholder in the bodies a member and a path within it."""
    builder = _Builder(scopes)
    return builder.root, builder.meanings


class _Builder:
    def __init__(self, scopes: Scopes) -> None:
        self._scopes, self._program = scopes, scopes.program
        self.root = Member("")
        self.meanings: dict[str, tuple[Member, str]] = {}
        self._hints: dict[str, str] = {}
        self._inner_names: dict[str, str] = {}  # What the block that made a value calls it.
        self._held: dict[str, tuple[Member, str]] = {}  # Where each layer's weight is first.
        self._leaves = self._blocks_of_one_layer()
        branches, placed = self._program.branches, dict[Statement, Step]()
        self._modes: list[list[Step]] = []
        for branch in branches:
            ordered = scopes.ordered([*self._program.shared, *branch.statements], not self._modes)
            placed |= {each: self._placed(each) for each in ordered if each not in placed}
            # The last step stands for the return.
            self._modes.append(
                [*map(placed.__getitem__, ordered), Step((), branch.returned, (ROOT,))]
            )
        self._place_weights()
        depths = {len(call.path) for step in placed.values() for call in step.calls[1:]}
        for depth in sorted(depths, reverse=True):
            self._outline(depth)
        inputs = list(map(str, self._program.inputs.values()))
        for *steps, last in self._modes:
            body, local = self._body(steps, inputs, ROOT)
            labels = list(self._program.inputs) if len(inputs) > 1 else ["x"]
            body.names |= dict(zip(body.parameters, labels, strict=False))
            self.root.bodies.append(replace(body, returned=renamed(last.expression, local)))
        for module in list(self.root.walk()):
            self._finish(module)

    def _module(self, path: Path) -> Member:
        module = self.root
        for depth, name in enumerate(path, 1):
            kind = self._scopes.kinds.get(path[:depth], "")
            module = self._add(module, name, Member(name.partition(".")[0], kind=kind))
        return module

    def _add(self, parent: Member, key: Hashable, new: Member) -> Member:
        member = parent.members.setdefault(key, new)
        member.parent, self.meanings[member.placeholder] = parent, (member, "")
        return member

    def _layers(self, statement: Statement) -> list[Layer]:
        return [self._program.layers[n] for n in statement.mentions() if n in self._program.layers]

    def _blocks_of_one_layer(self) -> set[Path]:
        """Such a block, as Gluon's Conv2D, is that layer."""
        layers: dict[Path, set[Hashable]] = defaultdict(set)
        for each, calls in self._scopes.calls.items():
            layers[calls[-1].path].update(map(_identity, self._layers(each)))
        in_layers = {
            name for each in self._program.layers.values() for name in each.weights.values()
        }
        loose = map(self._scopes.weight_path, self._program.weights.keys() - in_layers)
        parents = {(), *(path[:-1] for path in (*self._scopes.kinds, *loose))}
        steps = Counter(calls[-1] for calls in self._scopes.calls.values())
        parents |= {call.path for call, count in steps.items() if count > 8}
        return {path for path, held in layers.items() if len(held) == 1} - parents

    def _placed(self, statement: Statement) -> Step:
        calls, label = self._scopes.calls[statement], self._scopes.labels.get(statement, "")
        module, is_leaf = self._module(calls[-1].path), calls[-1].path in self._leaves
        names = {}
        for layer in self._layers(statement):
            key = (_identity(layer), "" if layer.weights else label)
            member = module if is_leaf else self._add(module, key, Member(label))
            member.layer, names[str(layer)] = layer, member.placeholder
            for role, weight in layer.weights.items():
                self._held.setdefault(weight, (member, role))
        results = tuple(map(str, statement.results))
        self._hints.update(dict.fromkeys(results, label))
        return Step(results, renamed(statement.expression, names), calls[: -1 if is_leaf else None])

    def _place_weights(self) -> None:
        for weight, value in self._program.weights.items():
            if weight not in self._held:
                *path, label = self._scopes.weight_path(weight)
                member = Member(label, weight=weight)
                self._held[weight] = self._add(self._module(tuple(path)), (weight,), member), ""
            self.meanings[str(value)] = self._held[weight]

    def _outline(self, depth: int) -> None:
        """Replace the steps of each block at this depth by a call, where that can be done."""
        runs = [
            [list(run) for _, run in itertools.groupby(steps, lambda step: step.calls[-1])]
            for steps in self._modes
        ]
        by_block: dict[Path, dict[int, list[list[Step]]]] = defaultdict(lambda: defaultdict(list))
        for mode, run in ((mode, run) for mode, own in enumerate(runs) for run in own):
            if len(path := run[0].calls[-1].path) == depth:
                by_block[path][mode].append(run)
        uses = [Counter(n for step in steps for n in step.mentions()) for steps in self._modes]
        for path, modes in by_block.items():
            module = self._module(path)
            found = [self._calls(module, own, uses[mode], mode == 0) for mode, own in modes.items()]
            usable = [each for each in found if each]
            is_trivial = not module.members and all(len(body.steps) == 1 for body, _ in usable)
            if len(usable) == len(found) and (module.label.isdecimal() or not is_trivial):
                module.bodies = [body for body, _ in usable]
                for own, (_, calls) in zip(modes.values(), usable, strict=True):
                    for run, call in zip(own, calls, strict=True):
                        run[:] = [call]
            for run in (run for own in modes.values() for run in own):
                run[:] = [replace(step, calls=step.calls[:-1]) for step in run]
        self._modes = [[step for run in own for step in run] for own in runs]

    def _calls(
        self, module: Member, runs: Sequence[list[Step]], uses: Mapping[str, int], is_training: bool
    ) -> tuple[Body, list[Step]] | None:
        """Return the body that all the runs share, and a call for each."""
        found, outputs, given = [], set(), dict[str, None]()
        for run in runs:
            call, steps = run[0].calls[-1], on_a_near_device(run, self.meanings)
            known = {name: n for n, name in enumerate(self._scopes.variables.get(call, ()))}
            taken = sorted(self._taken(steps, module), key=lambda name: known.get(name, len(known)))
            body, local = self._body(steps, taken, call)
            inside = Counter(name for step in run for name in step.mentions())
            outputs |= {local[r] for step in run for r in step.results if uses[r] > inside[r]}
            original = self._scopes.returned.get((call, is_training), ())
            given |= {local[name]: None for name in original if name in local}
            found.append((body, taken, {new: old for old, new in local.items()}))
        first = found[0][0]
        if any(body != first for body, *_ in found):
            return None
        # First what the original returns, in its order.
        made = [name for step in first.steps for name in step.results if name in outputs]
        returned = [name for name in given | dict.fromkeys(made) if name not in first.parameters]
        if not returned:
            return None
        for *_, values in found:
            self._inner_names |= {values[n]: first.names[n] for n in returned if n in first.names}
        first.returned = returned[0] if len(returned) == 1 else f"({', '.join(returned)})"
        calls = [
            Step(
                tuple(values[name] for name in returned),
                f"{module.placeholder}({', '.join(taken)})",
                run[0].calls,
            )
            for run, (_, taken, values) in zip(runs, found, strict=True)
        ]
        return first, calls

    def _taken(self, steps: Sequence[Step], module: Member) -> list[str]:
        """The values that come from outside. Another module's weight is one of them."""
        made = {name for step in steps for name in step.results}
        return [
            name
            for name in dict.fromkeys(name for step in steps for name in step.mentions())
            if name not in made
            and not (name in self.meanings and module in self.meanings[name][0].route())
        ]

    def _body(
        self, steps: Sequence[Step], taken: Sequence[str], call: Call
    ) -> tuple[Body, dict[str, str]]:
        made = [name for step in steps for name in step.results]
        # With leading zeros, which no placeholder of the program has.
        local = {name: f"_value00{n}" for n, name in enumerate(taken, 1)}
        local |= {name: f"_value0{n}" for n, name in enumerate(made, 1)}
        own = [
            Step(tuple(local[r] for r in s.results), renamed(s.expression, local)) for s in steps
        ]
        variables = self._scopes.variables.get(call, {})
        names = {local[name]: variables[name] for name in local if name in variables}
        for name in (name for step in steps if len(step.results) > 1 for name in step.results):
            inner = self._inner_names.get(name, "")
            if len(inner) > 1 and "[" not in inner and "[" in variables.get(name, "["):
                names[local[name]] = inner
        hints = {local[name]: self._hints[name] for name in made if self._hints.get(name)}
        return Body([local[name] for name in taken], own, "", names, hints), local

    def _finish(self, module: Member) -> None:
        if len(module.bodies) == 2 and module.bodies[0] == module.bodies[1]:
            module.bodies.pop()
        module.members = {
            key: each
            for key, each in module.members.items()
            if each.layer or each.weight or each.members or each.bodies
        }
        is_numbered = all(
            each.label.isdecimal()
            or (each.label in ("", "block") and "." in str(key) and not each.layer)
            for key, each in module.members.items()
        )
        chain = (is_numbered or module.kind == CHAIN) and self._chain(module)
        if chain and not module.members and len(chain) == 1 and module.parent:
            module.layer, module.bodies = chain[0].layer, []
        elif chain:
            module.members, module.bodies, module.is_chain = {}, [], True
            for n, each in enumerate(chain):
                self._add(module, n, each)

    def _chain(self, module: Member) -> list[Member] | None:
        """The members of an `nn.Sequential` that does the same as the module, if there is one."""
        if len(module.bodies) != 1 or module.bodies[0].parameters != [_INPUT]:
            return None
        [body], chain, last = module.bodies, [], _INPUT
        unused = {each.placeholder: each for each in module.members.values()}
        for step in body.steps:
            text, member = renamed(step.expression, {last: "x"}), None
            if call := re.fullmatch(r"(_layer\d+)\((.*)\)", text):
                text, member = call[2], unused.pop(call[1], None)
            if len(step.results) != 1 or bool(call) != bool(member):
                return None
            if member and member.layer and member.layer.arguments.get("in_features", 0) > 1:
                # They differ on a vector alone, which this layer would not take.
                text = text.replace("x.reshape(x.shape[0], -1)", "x.flatten(1)")
            if text != "x":
                if not (layer := _as_layer(text)):
                    return None
                chain.append(Member("", layer=layer))
            chain += [member] if member else []
            [last] = step.results
        return chain if body.returned == last and not unused else None


def on_a_near_device(steps: Sequence[Step], members: Container[str]) -> list[Step]:
    """Spare these steps the model's input, if they ask it for nothing but its device."""
    made = {name for step in steps for name in step.results}
    read = (n for s in steps for n in PLACEHOLDER.findall(_ON_ITS_DEVICE.sub("", s.expression)))
    near = next((name for name in read if name not in made and name not in members), None)
    device = f"{near}.device" if near else r"\g<0>"
    return [replace(s, expression=_ON_ITS_DEVICE.sub(device, s.expression)) for s in steps]


def _identity(layer: Layer) -> Hashable:
    return layer if layer.weights else (layer.kind, repr(layer.arguments))


def _as_layer(expression: str) -> Layer | None:
    for pattern, (kind, argument) in _AS_LAYERS.items():
        if match := re.fullmatch(pattern, expression):
            return Layer(kind, {argument: float(match[1])} if argument else {}, {}, {})
    return None
