"""Writes a program as a Python module, and says where each of the graph's weights lives in it."""

import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from neutral_train.errors import ConversionError
from neutral_train.utils.checks import listing
from neutral_train_convert.blocks import extract_repeated
from neutral_train_convert.constructors import SUPER, BlockClass, assignment, construction
from neutral_train_convert.export import Export
from neutral_train_convert.formatting import INDENT, definition, lines_of, parse
from neutral_train_convert.forward import forward_method
from neutral_train_convert.names import Labels, Namespace, identifier, kind_word
from neutral_train_convert.program import PLACEHOLDER, Branch, Layer, Program

CLASS_NAME = "Model"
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
    return _Writer(program, export).source()


class _Writer:
    def __init__(self, program: Program, export: Export) -> None:
        self._program, self._export = program, export
        self._labels = Labels(program.weights, export.known_as)
        self._helpers = [helper.__name__ for helper in program.helpers]
        classes = Namespace([CLASS_NAME, *self._helpers])
        self._blocks = [BlockClass(subgraphs, classes) for subgraphs in extract_repeated(program)]
        self._names = Namespace.of_a_module()
        self._attributes: dict[str, str] = {}  # Paths, by placeholder.
        self._places: dict[str, list[str]] = defaultdict(list)
        self._fixed: dict[str, float] = {}
        self._frozen: list[str] = []

    def source(self) -> Source:
        program = self._program
        init = [*definition("__init__", [], "None"), SUPER, *self._layers(), *self._loose_weights()]
        init += [*self._ties(), *self._freezing()]
        inputs = {str(value): name for name, value in program.inputs.items()}
        forward = forward_method(
            inputs, program.shared, program.branches, self._attributes, self._helpers
        )
        parts = [textwrap.dedent(inspect.getsource(helper)).rstrip() for helper in program.helpers]
        parts += [*map(self._block_class, self._blocks), _class(CLASS_NAME, init, forward)]
        body = "\n\n\n".join(parts)
        imports = [
            line for name, line in _IMPORTS.items() if re.search(rf"(?<![\w.]){name}\.\w", body)
        ]
        return Source("\n".join(imports) + f"\n\n\n{body}\n", dict(self._places), self._fixed)

    def _mentioned(self) -> list[str]:
        program = self._program
        texts = [s.expression for s in program.statements] + [b.returned for b in program.branches]
        return list(dict.fromkeys(PLACEHOLDER.findall(" ".join(texts))))

    def _layers(self) -> Iterator[str]:
        subgraphs = {
            str(subgraph.module): (block, n)
            for block in self._blocks
            for n, subgraph in enumerate(block.subgraphs)
        }
        members = {key: block.subgraphs[n].layers for key, (block, n) in subgraphs.items()}
        members |= {key: [layer] for key, layer in self._program.layers.items()}
        wanted = {}
        for key in filter(members.__contains__, self._mentioned()):
            label = self._labels.shared_by(
                n for layer in members[key] for n in layer.weights.values()
            )
            word = "block" if key in subgraphs else kind_word(members[key][0].kind)
            wanted[key] = identifier(label, word)
            if word in ("bn", "norm") and wanted[key].rpartition("_")[2].isdigit():
                wanted[key] += f"_{word}"
        repeats = list(wanted.values())
        for key, label in wanted.items():
            name = self._attributes[key] = self._names.claim(
                label, numbered=repeats.count(label) > 1
            )
            if key in subgraphs:
                block, n = subgraphs[key]
                for inner, layer in zip(block.layer_names, members[key], strict=True):
                    self._place(f"{name}.{inner}", layer)
                yield from assignment(name, block.construction(n))
            else:
                self._place(name, members[key][0])
                yield from assignment(name, construction(members[key][0]))

    def _place(self, path: str, layer: Layer) -> None:
        for own, weight in layer.weights.items():
            self._places[weight].append(f"{path}.{own}")
        self._fixed.update({f"{path}.{own}": value for own, value in layer.fixed.items()})
        still = self._export.frozen | self._export.constants
        trainable = [own for own in layer.weights if not own.startswith("running_")]
        frozen = [own for own in trainable if layer.weights[own] in still]
        if frozen and frozen == trainable:
            self._frozen.append(path)
        else:
            self._frozen += [f"{path}.{own}" for own in (*frozen, *layer.fixed)]

    def _loose_weights(self) -> Iterator[str]:
        """Declare the weights that no layer holds."""
        for weight, value in self._program.weights.items():
            if weight not in self._places:
                name = self._names.claim(identifier(self._labels.of_weight(weight), "weight"))
                self._places[weight] = [name]
                kind = self._export.weights[weight].dtype.name
                of_kind = f", dtype=torch.{kind}" * value.is_integer
                zeros = f"torch.zeros({list(value.shape or ())}{of_kind})"
                if weight in self._export.constants or value.is_integer:
                    yield from lines_of("", parse(f'self.register_buffer("{name}", {zeros})'), 2)
                else:
                    still = ", requires_grad=False" * (weight in self._export.frozen)
                    yield from assignment(name, f"nn.Parameter({zeros}{still})")
            self._attributes[str(value)] = self._places[weight][0]

    def _ties(self) -> Iterator[str]:
        for weight, (first, *others) in self._places.items():
            if others and "running_" in first.rpartition(".")[2]:
                raise ConversionError(
                    f"{listing([first, *others])} share the statistics {weight!r}, but differ in "
                    "their settings. Give each BatchNorm statistics of its own."
                )
            for other in others:
                yield from assignment(other, f"self.{first}")

    def _freezing(self) -> Iterator[str]:
        if len(self._frozen) > 2:
            listed = parse(f"[{', '.join(f'self.{path}' for path in self._frozen)}]")
            yield from lines_of("for frozen in ", listed, 2, ":")
            yield f"{3 * INDENT}frozen.requires_grad_(False)"
        else:
            yield from (f"{2 * INDENT}self.{path}.requires_grad_(False)" for path in self._frozen)

    def _block_class(self, block: BlockClass) -> str:
        first = block.subgraphs[0]
        branch = Branch(list(first.statements), str(first.statements[-1].results[0]))
        attributes = dict(zip(map(str, first.layers), block.layer_names, strict=True))
        forward = forward_method({first.input: "x"}, [], [branch], attributes, self._helpers)
        return _class(block.name, block.init_method(), forward)


def _class(name: str, init: list[str], forward: list[str]) -> str:
    return "\n".join([f"class {name}(nn.Module):", *init, "", *forward])
