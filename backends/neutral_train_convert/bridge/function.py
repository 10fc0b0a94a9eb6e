"""A Gluon block or function as a function of tensors: converted and verified when first called."""

import json
import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import mxnet as mx
import torch
from mxnet import autograd

from neutral_train.errors import ConversionError
from neutral_train.utils.checks import listing
from neutral_train_convert.bridge import layers
from neutral_train_convert.bridge.arrays import BridgeArrays, to_host, to_ndarrays
from neutral_train_convert.bridge.settings import Settings
from neutral_train_convert.bridge.tracing import FlatCall, arrays_in, essence, filled, form_of
from neutral_train_convert.bridge.weights import Weights
from neutral_train_convert.conversion import Conversion, convert_and_verify
from neutral_train_convert.export import Export
from neutral_train_convert.mxnet_graphs import tracing
from neutral_train_convert.mxnet_graphs.shapes import Fitting
from neutral_train_mxnet.blocks import Block, all_parameters, walk
from neutral_train_mxnet.lazy_seed import graph_draws
from neutral_train_mxnet.substitution.scope import within
from neutral_train_mxnet_entry.loss_heads import has_heads

_log = logging.getLogger("neutral_train")

_MOST_FORMS = 32
_MANY_CONVERSIONS = 10


class _Module:
    """One verified conversion, on the run's tensors."""

    def __init__(self, conversion: Conversion, call: FlatCall, weights: Weights) -> None:
        self._converted, self._weights = conversion.converted, weights
        self._parameters = {each.name: each for each in all_parameters(call).values()}
        self._tied_at = -1
        self.module = self.call = self._converted.model.to(weights.device)
        self.results, self.num_inputs = dict(call.results), len(self._converted.inputs)
        self.evaluation_graph = call.evaluation_graph()
        graphs = self._converted.export.graphs
        self.draws = {m == "train": graph_draws(json.loads(text)) for m, text in graphs.items()}
        layers.follow_gluon(self._converted)
        for name in layers.unit_scales(self._converted) & self._parameters.keys():
            with autograd.pause():
                self._parameters[name].data()[:] = 1
        weights.add(self._parameters)

    def __call__(self, tensors: list[torch.Tensor], training: bool) -> Any:
        self._weights.take_back()
        if self._tied_at != self._weights.version:
            layers.tie(self._converted, self._weights.tensors(self._parameters))
            self._tied_at = self._weights.version
        if self.module.training != training:
            self.module.train(training)
        try:
            outputs = self.call(*tensors, *[None] * (self.num_inputs - len(tensors)))
        finally:
            if training:
                self._weights.note_change()
        return filled(self.results[training], arrays_in(outputs))


class ConvertedFunction:
    """It is traced again whenever its settings change, and converted again if its graph has.

    Args:
        origin: Its name in messages.
        most_conversions: A function that needs more is refused.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        origin: str,
        weights: Weights,
        arrays: BridgeArrays,
        most_conversions: int | None = None,
    ) -> None:
        self._function, self._origin = function, origin
        self._weights, self._arrays = weights, arrays
        self._num_conversions, self._most_conversions = 0, most_conversions
        self._settings: Settings | None = None
        self._by_form: dict[Hashable, _Module] = {}
        self._by_graphs: dict[Hashable, _Module] = {}  # What the last settings gave.
        self.compiles = False

    def __call__(self, *args: Any) -> Any:
        training, form = bool(autograd.is_training()), form_of(args)
        is_full = len(self._by_form) > _MOST_FORMS  # Each batch may bring its own file names.
        if self._settings is None or is_full or self._settings.have_changed():
            in_use = set(self._by_form.values())
            self._by_graphs = {k: each for k, each in self._by_graphs.items() if each in in_use}
            self._by_form = {}
        module = self._by_form.get((form, training))
        if module is None:
            module = self._by_form[form, training] = self._module_for(args, training)
        if module.draws[training]:
            self._arrays.before_a_draw()
        return module(arrays_in(args), training)

    def _module_for(self, args: Any, training: bool) -> _Module:
        self._settings, before = None, Settings(self._function)
        _refuse_forward_hooks(before.blocks, self._origin)
        call = FlatCall(self._function, _outermost(before.blocks), args)
        try:
            with mx.name.NameManager(), within(None):
                module = None if training else self._with_that_evaluation(call)
            module = module or self._converted(call, args)
        except ConversionError:
            before.restore()  # The traces were calls, which the block may have counted.
            raise
        self._settings = Settings(self._function)
        return module

    def _with_that_evaluation(self, call: FlatCall) -> _Module | None:
        """A detector takes its targets in training only, and needs no second conversion."""
        graph = call.evaluation_graph()
        known = self._by_graphs.values()
        return next((each for each in known if graph and each.evaluation_graph == graph), None)

    def _converted(self, call: FlatCall, args: Any) -> _Module:
        tensors = arrays_in(args)
        with mx.name.NameManager(), within(None):
            traced = tracing.trace(call, self._origin, len(tensors))
        key = form_of(tensors), *map(essence, traced.graphs.values()), repr(call.results)
        if key in self._by_graphs:
            return self._by_graphs[key]
        self._refuse_what_would_go_wrong(traced)
        sample = _few_samples(traced, tensors)
        if any(p._deferred_init for p in all_parameters(call).values()):
            with autograd.record():  # As Gluon draws them, so that a seed gives the same start.
                call(*to_ndarrays(sample))
        _log.info("Converting %s to PyTorch, and checking it against MXNet.", self._origin)
        conversion = self._arrays.with_own_rng(partial(self._verified, call, sample, tensors))
        notes = conversion.verification.notes if conversion.verification else []
        _log.info("%s", " ".join([conversion.verdict, *notes]))
        module = self._by_graphs[key] = _Module(conversion, call, self._weights)
        if self.compiles:
            module.call = torch.compile(module.module)  # type: ignore[assignment]
        return module

    def _refuse_what_would_go_wrong(self, traced: Export) -> None:
        if self._num_conversions == self._most_conversions:
            raise ConversionError(f"{self._origin} keeps changing.")
        self._num_conversions += 1
        if self._num_conversions == _MANY_CONVERSIONS:
            _log.warning(
                "%s keeps changing, and each change costs a conversion. Pass a number that "
                "changes as an array, or keep it in a gluon.Constant.",
                self._origin,
            )
        if kept := Settings(self._function).kept_symbols():
            raise ConversionError(
                f"{self._origin} keeps a value of its forward pass in {listing(kept)}, which "
                "PyTorch would not update. Return that value instead."
            )
        if any(has_heads(json.loads(text)) for text in traced.graphs.values()):
            raise ConversionError(
                f"{self._origin} has a loss head of the Module API, such as SoftmaxOutput. Load "
                "its files with neutral_train_mxnet.load_symbol, which gives logits in training."
            )

    def _verified(
        self, call: FlatCall, sample: list[torch.Tensor], whole: list[torch.Tensor]
    ) -> Conversion:
        def on(tensors: list[torch.Tensor]) -> Conversion:
            inputs = [to_host(x).copy() for x in tensors]
            export, _ = tracing.export(call, self._origin, [x.shape for x in inputs])
            return convert_and_verify(export, inputs)

        with (
            within(None),
            autograd.pause(),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            try:
                return on(sample)
            except ConversionError:  # The first axis may be time, and no longer fit the lengths.
                if sample is whole:
                    raise
            return on(whole)


def _few_samples(traced: Export, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The check keeps every activation, on the host. Two samples do, or one for an R-CNN."""
    size, fitting = tensors[0].shape[:1], Fitting(traced)
    for count in (n for n in (2, 1) if (n,) <= size):
        few = [x[:count] if x.shape[:1] == size else x for x in tensors]
        shapes = dict(zip(traced.inputs, (tuple(x.shape) for x in few), strict=True))
        if fitting.completed(shapes, []) is not None:
            return tensors if (count,) == size else few
    return tensors


def _outermost(blocks: Sequence[Block]) -> list[Block]:
    inner = {id(child) for block in blocks for child in block._children.values()}
    return [block for block in blocks if id(block) not in inner]


def _refuse_forward_hooks(blocks: Sequence[Block], origin: str) -> None:
    for root in _outermost(blocks):
        for prefix, block in walk(root):
            if block._forward_hooks or block._forward_pre_hooks:
                raise ConversionError(
                    f"{prefix[:-1] or origin} has a forward hook, which PyTorch would never call. "
                    "Return the values that it reads from the block instead."
                )
