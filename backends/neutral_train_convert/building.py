"""A converted model: its code, the module that the code builds, and its weights' names."""

import hashlib
import linecache
import sys
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import nn

from neutral_train.errors import ConversionError
from neutral_train.utils.text import printable
from neutral_train.weights.weight_map import WeightMap
from neutral_train_convert.export import Export
from neutral_train_convert.translate import translate
from neutral_train_convert.writing.source import CLASS_NAME, Source, write_source


@dataclass
class ConvertedModel:
    export: Export
    source: Source
    model: nn.Module
    inputs: list[str]  # The graph's names, in the order of `forward`.
    notes: list[str]

    def weight_map(self) -> WeightMap:
        """From the names in the original's checkpoints to the module's."""
        weight_map = WeightMap(filled=dict(self.source.fixed))
        for weight in self.export.weights:
            names = self.export.known_as.get(weight, [weight])
            places = self.source.places.get(weight, [])
            weight_map.pairs.update(zip(names, places, strict=False))
            weight_map.ignored += names[len(places) :]
        return weight_map


def convert(export: Export) -> ConvertedModel:
    program = translate(export)
    source = write_source(program, export)
    model = _build(source.code, export.origin)
    if any(export.weights[weight].dtype == "float64" for weight in source.places):
        model.double()
    if any(export.weights[weight].dtype == "float16" for weight in source.places):
        program.notes.append("The float16 weights were widened to float32.")
    _load(model, source, export)
    return ConvertedModel(
        export, source, model, list(program.inputs), [*export.notes, *program.notes]
    )


def load_code(code: str) -> ModuleType:
    name = f"converted_from_mxnet_{hashlib.sha256(code.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = file = f"<{name}>"
        linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
        exec(compile(code, file, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


def _build(code: str, origin: str) -> nn.Module:
    """Run the very code that a user gets, so that there is no second path to differ from it."""
    module = load_code(code)
    try:
        with torch.random.fork_rng(devices=[]):
            model: nn.Module = getattr(module, CLASS_NAME)()
    except (ValueError, RuntimeError, TypeError) as error:
        raise ConversionError(
            f"{origin} has a layer that PyTorch cannot build: {error}."
        ) from error
    return model


def _load(model: nn.Module, source: Source, export: Export) -> None:
    state = model.state_dict()
    for place, value in source.fixed.items():
        state[place].fill_(value)
    for weight, (place, *_) in source.places.items():
        values = export.weights[weight]
        if values.shape != state[place].shape:
            raise ConversionError(
                f"{printable(weight)} has the shape {values.shape}, but {export.origin} needs "
                f"{tuple(state[place].shape)}. Are the two files from one export?"
            )
        state[place].copy_(torch.tensor(values))
