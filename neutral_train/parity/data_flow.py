"""Pairs layers by what they are fed, for twins that agree neither in names nor in any order."""

from contextlib import suppress

from neutral_train.parity.forward import ActivationPatcher, ModelPair
from neutral_train.parity.layers import Layers, WeightedLayer
from neutral_train.parity.measure import are_close
from neutral_train.parity.reference import ForwardPass, LayerCall, Values
from neutral_train.parity.weight_mapping import LayerPairs, map_entries
from neutral_train.weights.weight_map import WeightMap


def pair_by_data_flow(
    models: ModelPair, fixed: LayerPairs, free: tuple[Layers, Layers], guesses: LayerPairs
) -> tuple[LayerPairs, list[set[str]]]:
    """Return the pairs, and the groups of the first model's layers that share an input."""
    matcher, reference = _DataFlowMatcher(models, free, guesses), models.reference
    called = {call.path for each in reference.passes for call in each.calls}
    for a, b in guesses:  # What is never called as a layer of its own cannot be followed.
        if a.path not in called or b.path != b.owner or b.kind == "fused":
            matcher.take(a, b)
    for pass_a in reversed(reference.random_passes):
        matcher.run(pass_a, fixed)
    for a, b in guesses:
        matcher.take(a, b)
    for a in list(matcher.free_a):
        for b in [layer for layer in matcher.free_b if layer.signature == a.signature][:1]:
            matcher.take(a, b)
    return matcher.pairs, matcher.ties


class _DataFlowMatcher:
    """Gives each layer of the second model a partner's weights just before it runs."""

    def __init__(self, models: ModelPair, free: tuple[Layers, Layers], guesses: LayerPairs) -> None:
        self._models, self._runner, self._tolerances = models, models.runner, models.tolerances
        self.free_a, self.free_b = map(list, free)
        self._guessed = {b.path: a for a, b in reversed(guesses)}
        self.pairs: LayerPairs = []
        self.ties: list[set[str]] = []

    def take(self, a: WeightedLayer, b: WeightedLayer) -> None:
        if any(a is layer for layer in self.free_a) and any(b is layer for layer in self.free_b):
            self.free_a.remove(a)
            self.free_b.remove(b)
            self.pairs.append((a, b))

    def _load(self, pairs: LayerPairs) -> None:
        mapped = map_entries(pairs, self._models.reference.weights, WeightMap())
        self._runner.probe.load(self._models.random_weights_for_b(mapped.weight_map))

    def run(self, pass_a: ForwardPass, fixed: LayerPairs) -> None:
        self._load(fixed + self.pairs)
        self._partners = {b.path: a.path for a, b in fixed + self.pairs}
        self._patcher = ActivationPatcher(pass_a, self._partners, self._tolerances)
        self._inputs = {call.path: call.input for call in reversed(pass_a.calls)}
        with suppress(Exception):  # The pairs so far still tell where it went wrong.
            self._runner.trace(ForwardPass(pass_a.mode, True), self)

    def before(self, call: LayerCall) -> Values | None:
        b = next((layer for layer in self.free_b if layer.path == call.path), None)
        if b is not None and (a := self._partner_for(b, call)) is not None:
            self.take(a, b)
            self._partners[b.path] = a.path
            self._load([(a, b)])
        return self._patcher.before(call)

    def after(self, call: LayerCall) -> Values | None:
        return self._patcher.after(call)

    def _partner_for(self, b: WeightedLayer, call: LayerCall) -> WeightedLayer | None:
        inputs, tolerance = self._inputs, self._tolerances.output
        same_shape = [a for a in self.free_a if a.signature == b.signature and a.path in inputs]
        same_input = [a for a in same_shape if are_close(inputs[a.path], call.input, tolerance)]
        if len(same_input) > 1 and not any(same_input[0].path in tie for tie in self.ties):
            self.ties.append({a.path for a in same_input})
        num_in_b = sum(layer.signature == b.signature for layer in self.free_b)
        if not same_input and num_in_b > len(same_shape):
            return None  # The second model has one too many of these, and this may be it.
        options = same_input or same_shape
        guessed = [a for a in options if a is self._guessed.get(b.path)]
        return next(iter(guessed or options), None)
