"""Gives modules that do the same one class, and writes the calls that build members."""

import functools
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from neutral_train_convert.export import Export
from neutral_train_convert.program import PLACEHOLDER, Layer, renamed
from neutral_train_convert.writing.formatting import definition, lines_of, parse
from neutral_train_convert.writing.forward import DECODE, Surroundings, forward_method
from neutral_train_convert.writing.modules import Body, Member
from neutral_train_convert.writing.names import Namespace, class_name, identifier, kind_word

CLASS_NAME = "Model"
_WIDTHS = {
    *("in_channels", "out_channels", "in_features", "out_features"),
    *("num_features", "num_parameters", "normalized_shape"),
}
# What `nn.LSTM` and its kin take through *args, where no signature shows it.
_HIDDEN_DEFAULTS = {"num_layers": 1, "dropout": 0, "bidirectional": False}
_NONE: Any = inspect.Parameter.empty
_signature = functools.lru_cache(inspect.signature)
_FACTOR = re.compile(r"(?<= [*/] )\d[\d.]*(?:e[+-]?\d+)?(?![\w.])")
_LONGEST_UNIT = 4  # Layers, in a chain that is named after them.


def access(path: str) -> str:
    """The expression for a name of the `state_dict`."""
    return re.sub(r"\.(\d+)\b", r"[\1]", f"self.{path}")


def path_of(member: Member, own: str = "", start: Member | None = None) -> str:
    return ".".join([*(each.name for each in member.route(start)), *filter(None, [own])])


def assignment(path: str, expression: str) -> list[str]:
    return lines_of(f"{access(path)} = ", parse(expression), 2)


class _Setting(NamedTuple):
    """An argument in the call that builds a member."""

    key: str
    value: Any
    default: Any = _NONE
    owner: str = ""

    @property
    def is_a_width(self) -> bool:
        return self.key in _WIDTHS or "_channels" in self.key


class Classes:
    """A class's parameters are whatever differs between its instances."""

    def __init__(
        self,
        root: Member,
        meanings: Mapping[str, tuple[Member, str]],
        export: Export,
        helpers: Collection[str],
    ) -> None:
        self._root, self._meanings, self._export, self._helpers = root, meanings, export, helpers
        self._learnt: set[Member] = set()
        for member in root.walk():
            _name_members(member)
            if (member.layer and member.layer.weights) or self._learnt & {*member.members.values()}:
                self._learnt.add(member)
        numbers: dict[Hashable, int] = {}
        self._patterns: dict[Member, int] = {}
        alike: dict[int, list[Member]] = defaultdict(list)  # Each after its members' kinds.
        for member in root.walk():
            self._patterns[member] = numbers.setdefault(self._pattern(member), len(numbers))
            alike[self._patterns[member]].append(member)
        sites = Counter(
            self._patterns[m] for first, *_ in alike.values() for m in first.members.values()
        )
        self._instances = [each for n, each in alike.items() if self._has_class(each[0], sites[n])]
        self._names = _class_names(self._instances, helpers)
        self._arguments: dict[Member, list[_Setting]] = {}

    def definitions(self) -> Iterator[tuple[list[str], list[str]]]:
        """Yield each class up to the end of its `__init__`, and the rest. The model is the last."""
        return map(self._definition, self._instances)

    def _has_class(self, member: Member, sites: int) -> bool:
        parts = member.members.values()
        if member.is_chain and member.parent:
            is_a_unit = len(parts) <= _LONGEST_UNIT and all(each.layer for each in parts)
            return is_a_unit and sites > 2 and len(self._learnt.intersection(parts)) > 1
        return not (member.layer or member.weight or _is_a_list(member))

    def _attributes(self, module: Member) -> dict[str, str]:
        texts = [e for b in module.bodies for e in (b.returned, *(s.expression for s in b.steps))]
        names = filter(self._meanings.__contains__, PLACEHOLDER.findall(" ".join(texts)))
        return {name: access(path_of(*self._meanings[name], module)) for name in names}

    def _code(self, module: Member) -> str:
        lines = [
            f"{body.parameters} {[(s.results, s.expression) for s in body.steps]} {body.returned}"
            for body in module.bodies
        ]
        return renamed("\n".join(lines), self._attributes(module))

    def _pattern(self, member: Member) -> Hashable:
        if member.layer:
            return member.layer.kind, *member.layer.arguments
        if member.weight:
            return self._declaration(member.weight, "", "")
        parts = [(each.name, self._patterns[each]) for each in member.members.values()]
        kind = "" if member.is_chain or _is_a_list(member) else member.kind
        return kind, member.is_chain, not member.parent, _FACTOR.sub("", self._code(member)), *parts

    def _settings(self, member: Member) -> list[_Setting]:
        if member.layer:
            pairs = member.layer.arguments.items()
            return [_Setting(key, value, _default(member.layer, key)) for key, value in pairs]
        if member.weight:
            return [_Setting(f"{member.name}_shape", self._export.weights[member.weight].shape)]
        if member in self._arguments:
            return self._arguments[member]
        return [each for part in member.members.values() for each in self._settings(part)]

    def _definition(self, instances: Sequence[Member]) -> tuple[list[str], list[str]]:
        first, rows = instances[0], []
        for each in instances:
            rows.append(
                [
                    setting._replace(owner=_word(part) if each.is_chain else part.name)
                    for part in each.members.values()
                    for setting in self._settings(part)
                ]
            )
            count = len(rows[-1])
            rows[-1] += [_Setting("scale", _number(n)) for n in _FACTOR.findall(self._code(each))]
        variables, parameters = _parameters(list(zip(*rows, strict=True)), self._helpers)
        for n, each in enumerate(instances):
            self._arguments[each] = [column[n]._replace(key=k) for k, column in parameters.items()]
        base = "nn.Sequential" if first.is_chain else "nn.Module"
        listed = (_annotated(name, column) for name, column in parameters.items())
        head = [f"class {self._names[first]}({base}):", *definition("__init__", listed, "None")]
        head += self._init(first, iter(variables[:count]))
        if not first.bodies:
            return head, []
        space = Namespace.of_a_module(DECODE, *(each.name for each in first.members.values()))
        stored = {name: space.claim(name) for name in dict.fromkeys(variables[count:]) if name}
        head += [line for name, own in stored.items() for line in assignment(own, name)]
        factors = iter([name and f"self.{stored[name]}" for name in variables[count:]])
        bodies = [_with_factors(body, factors) for body in first.bodies]
        attributes = self._attributes(first)
        learnt = {name for name in attributes if self._meanings[name][0] in self._learnt}
        methods = forward_method(bodies, Surroundings(attributes, learnt, self._helpers))
        return (head if first.members or stored else head[:1]), methods

    def _init(self, module: Member, variables: Iterator[str]) -> list[str]:
        members = module.members.values()
        parts = ", ".join(self._construction(m, variables) for m in members if module.is_chain)
        lines = lines_of("", parse(f"super().__init__({parts})"), 2)
        for each in () if module.is_chain else members:
            text = self._construction(each, variables)
            is_a_buffer = text.startswith("self.")
            lines += lines_of("", parse(text), 2) if is_a_buffer else assignment(each.name, text)
        return lines

    def _construction(self, member: Member, variables: Iterator[str]) -> str:
        """`variables` gives, for each setting in turn, a name to write in its place or nothing."""
        if not (member.layer or member.weight or member in self._arguments):
            parts = ", ".join(self._construction(m, variables) for m in member.members.values())
            return f"nn.Sequential({parts})" if member.is_chain else f"nn.ModuleList([{parts}])"
        given = [(each, next(variables)) for each in self._settings(member)]
        if member.weight:
            [(shape, name)] = given
            return self._declaration(member.weight, member.name, name or str(shape.value))
        if member.layer:
            kind, known = member.layer.kind, _signature(member.layer.kind).parameters
            callee = "nn." * kind.__module__.startswith("torch.") + kind.__name__
            bare = {key for key, each in known.items() if each.default is _NONE}
            bare |= set(list(known)[:1]) if len(given) == 1 else set()
        else:
            callee = self._names[member]
            bare = {each.key for each, _ in given if each.is_a_width or each.key == "kernel_size"}
        words = [
            f"{each.key}=" * (each.key not in bare) + (name or repr(each.value))
            for each, name in given
            if name or each.key in bare or each.value != each.default
        ]
        return f"{callee}({', '.join(words)})"

    def _declaration(self, weight: str, name: str, shape: str) -> str:
        kind = self._export.weights[weight].dtype
        zeros = f"torch.zeros({shape}{f', dtype=torch.{kind.name}' * (kind.kind != 'f')})"
        if weight in self._export.constants or kind.kind != "f":
            return f'self.register_buffer("{name}", {zeros})'
        return f"nn.Parameter({zeros}{', requires_grad=False' * (weight in self._export.frozen)})"


def _default(layer: Layer, key: str) -> Any:
    known = _signature(layer.kind).parameters.get(key)
    return known.default if known else _HIDDEN_DEFAULTS.get(key, _NONE)


def _number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


def _with_factors(body: Body, factors: Iterator[str]) -> Body:
    def written(text: str) -> str:
        return _FACTOR.sub(lambda match: next(factors) or match[0], text)

    return replace(body, steps=[replace(s, expression=written(s.expression)) for s in body.steps])


def _is_a_list(member: Member) -> bool:
    is_numbered = all(m.label.isdecimal() and not m.weight for m in member.members.values())
    return is_numbered and bool(member.parent) and not (member.bodies or member.is_chain)


def _word(member: Member) -> str:
    return kind_word(member.layer.kind) if member.layer else "weight" if member.weight else "block"


def _name_members(module: Member) -> None:
    if _is_a_list(module):
        pairs = module.members.items()
        module.members = dict(sorted(pairs, key=lambda pair: (len(pair[1].label), pair[1].label)))
    members = module.members.values()
    if module.is_chain or _is_a_list(module):
        names = list(map(str, range(len(members))))
    else:
        space = Namespace.of_a_module(*[DECODE] * (len(module.bodies) > 1))
        names = space.claim_all([identifier(each.label, _word(each)) for each in members])
    for each, name in zip(members, names, strict=True):
        each.name = name


def _class_names(
    classes: Sequence[Sequence[Member]], helpers: Collection[str]
) -> dict[Member, str]:
    kinds: dict[str, list[Sequence[Member]]] = defaultdict(list)
    for instances in classes[:-1]:
        first = instances[0]
        kind = first.kind.removeprefix("Hybrid")
        if first.is_chain:
            layers = (each.layer.kind for each in first.members.values() if each.layer)
            kind = " ".join(k.__name__ if "LU" in k.__name__ else kind_word(k) for k in layers)
        kinds[class_name(first.label if kind == "Sequential" else kind, "Block")].append(instances)
    space = Namespace.of_a_function([CLASS_NAME, *helpers])
    names = {classes[-1][0]: CLASS_NAME}
    for kind, variants in kinds.items():
        counts = Counter(m.name for first, *_ in variants for m in first.members.values())
        for instances in variants:
            own = [m.name for m in instances[0].members.values() if counts[m.name] < len(variants)]
            own = [name for name in own if name.isalpha() and counts[name] == 1]
            name = space.claim(f"{kind}With{class_name(own[0], '')}" if len(own) == 1 else kind)
            names.update(dict.fromkeys(instances, name))
    return names


def _parameters(
    columns: Sequence[Sequence[_Setting]], helpers: Collection[str]
) -> tuple[list[str], dict[str, list[_Setting]]]:
    """Return each column's parameter, or nothing where it is constant, and their settings."""
    widths = [n for n, column in enumerate(columns) if column[0].is_a_width]
    values = [tuple(repr(each.value) for each in column) for column in columns]
    of_widths = {values[n] for n in widths}
    sides = {values[widths[-1]]: "out"} if widths else {}
    if widths and columns[widths[0]][0].key != "out_channels":
        sides[values[widths[0]]] = "in"
    if len(others := {own for own in of_widths - sides.keys() if len(set(own)) > 1}) == 1:
        sides[others.pop()] = "mid"
    space, names, found, variables = Namespace.of_a_function(helpers), {}, {}, []
    for column, own in zip(columns, values, strict=True):
        key, _, default, owner = first = column[0]
        is_a_width = first.is_a_width or (key.endswith("groups") and own in of_widths)
        identity = ("channels" if is_a_width else key, own)
        if len(set(own)) > 1 and identity not in names:
            wanted = key if key not in found else f"{owner}_{key}".lstrip("_")
            if is_a_width:
                wanted = f"{sides.get(own, f'{owner}_in' if key[0] == 'i' else owner)}_channels"
            names[identity] = space.claim(wanted)
            is_taken = not is_a_width and key != "kernel_size" and repr(default) in own
            found[names[identity]] = [
                s._replace(default=default if is_taken else _NONE) for s in column
            ]
        variables.append(names.get(identity, ""))

    def place(name: str) -> tuple[bool, ...]:
        return "_channels" not in name, name != "kernel_size", found[name][0].default is not _NONE

    return variables, {name: found[name] for name in sorted(found, key=place)}


def _annotated(name: str, column: Sequence[_Setting]) -> str:
    kinds = " | ".join(sorted({type(each.value).__name__ for each in column}))
    default = column[0].default
    text = f"{name}: {kinds.replace('NoneType', 'None')}"
    return text if default is _NONE else f"{text} = {default!r}".replace("'", '"')
