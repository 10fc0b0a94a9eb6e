"""Pairs the layers of two models, and proves it: on random weights, only the right way agrees."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any

from neutral_train.backend.weight_names import common_name
from neutral_train.parity.data_flow import pair_by_data_flow
from neutral_train.parity.forward import ForwardResult, ModelPair
from neutral_train.parity.layers import (
    Layers,
    WeightedLayer,
    layers_by_entry,
    split_fused_projections,
)
from neutral_train.parity.reference import ForwardPass
from neutral_train.parity.weight_mapping import LayerPairs, MappedWeights, map_entries
from neutral_train.utils.checks import listing
from neutral_train.weights.map_application import resolve_weight_map
from neutral_train.weights.weight_map import WeightMap

_MAX_TRIALS = 60


@dataclass
class Pairing:
    """One way to pair the layers, and how b did with it."""

    method: str
    pairs: LayerPairs
    mapped: MappedWeights
    results: list[ForwardResult]  # Of the passes with random weights.

    @property
    def partners(self) -> dict[str, str]:
        return {b.path: a.path for a, b in self.pairs if a.path == a.owner and b.path == b.owner}

    @property
    def is_proven(self) -> bool:
        return all(result.outputs_agree for result in self.results)

    @property
    def cost(self) -> tuple[bool, int, int]:
        """The lowest is the best."""
        num_differences = sum(result.num_differences for result in self.results)
        return not self.is_proven, len(self.mapped.mismatches), num_differences


@dataclass
class SearchResult:
    best: Pairing
    unpaired_a: Layers  # In the order that they are called.
    unpaired_b: Layers
    ambiguity: str | None  # Why the pairing is ambiguous, with the candidates.
    guessed: LayerPairs  # Pairs that no proof, name or shape decides.


def find_pairing(models: ModelPair, given: WeightMap) -> SearchResult:
    return _PairingSearch(models, given).run()


class _PairingSearch:
    def __init__(self, models: ModelPair, given: WeightMap) -> None:
        self._models, self._passes = models, models.reference.random_passes
        sides = [models.reference.layers, models.runner.layers]
        self._given = resolve_weight_map(given, *map(layers_by_entry, sides))
        for n, side in enumerate(sides):
            fused = {layer.signature for layer in side if layer.kind == "fused"}
            if fused - {layer.signature for layer in sides[1 - n]}:
                sides[n] = split_fused_projections(side)
        self._fixed, self._a, self._b = self._apply_given_map(sides)
        self._settled = {a.path for a, _ in self._fixed}
        self._order_a = _call_order([each.order for each in reversed(self._passes)])
        self._order_b = _call_order(
            [self._calls_of_b(each.mode) for each in reversed(self._passes)]
        )

    def _apply_given_map(self, sides: list[Layers]) -> tuple[LayerPairs, Layers, Layers]:
        given = self._given
        a_of, b_of = map(layers_by_entry, sides)
        fixed = {
            a_of[s].path: (a_of[s], b_of[t]) for s, t in given.items() if s in a_of and t in b_of
        }
        a = _still_unpaired(sides[0], set(fixed), given.ignored)
        b = _still_unpaired(sides[1], {layer.path for _, layer in fixed.values()}, given.filled)
        return list(fixed.values()), _without_extra_constants(a, b), _without_extra_constants(b, a)

    def _calls_of_b(self, mode: str) -> list[str]:
        forward_pass = ForwardPass(mode, False)
        with suppress(Exception):  # The calls up to a failure still give an order.
            self._models.runner.trace(forward_pass)
        return forward_pass.order

    def _evaluate(self, method: str, pairs: LayerPairs) -> Pairing:
        models, reference = self._models, self._models.reference
        pairs = sorted(self._fixed + pairs, key=lambda pair: _call_position(pair[0], self._order_a))
        pairing = Pairing(method, pairs, map_entries(pairs, reference.weights, self._given), [])
        weights = models.random_weights_for_b(pairing.mapped.weight_map)
        pairing.results = [
            models.compare_forward(each, weights, pairing.partners) for each in self._passes
        ]
        return pairing

    def run(self) -> SearchResult:
        a = sorted(self._a, key=lambda layer: _call_position(layer, self._order_a))
        b = sorted(self._b, key=lambda layer: _call_position(layer, self._order_b))
        tried: dict[frozenset[Any], Pairing] = {}
        for method, pairs in islice(self._candidates(a, b, tried), _MAX_TRIALS):
            key = frozenset((first.path, second.path) for first, second in pairs)
            if key not in tried:
                label = method if a or not self._given else "the given map"
                tried[key] = self._evaluate(label, pairs)
                if tried[key].is_proven and not tried[key].mapped.mismatches:
                    break
        best = min(tried.values(), key=lambda pairing: pairing.cost)
        best.mapped.weight_map.notes += _crossed_name_notes(best.pairs, self._settled)
        paired = {id(layer) for pair in best.pairs for layer in pair}
        unpaired_a, unpaired_b = (
            [each for each in side if not each.is_optional and id(each) not in paired]
            for side in (a, b)
        )
        same_shape = Counter(layer.signature for layer in a)
        guessed = [
            (first, second)
            for first, second in ([] if best.is_proven else best.pairs)
            if first.path not in self._settled
            and same_shape[first.signature] > 1
            and common_name(first.path) != common_name(second.path)
        ]
        ambiguity = self._ambiguity(best, list(tried.values()))
        return SearchResult(best, unpaired_a, unpaired_b, ambiguity, guessed)

    def _candidates(
        self, a: Layers, b: Layers, tried: dict[Any, Pairing]
    ) -> Iterator[tuple[str, LayerPairs]]:
        by_name = {(common_name(layer.path), layer.signature): layer for layer in b}
        keyed = ((layer, (common_name(layer.path), layer.signature)) for layer in a)
        named = [(layer, by_name[key]) for layer, key in keyed if key in by_name]
        if len(named) == len(a) == len(b):
            yield "name", named
        in_order = _in_order(a, b)
        if len(in_order) == len(a) == len(b):
            yield "execution order", in_order
            yield "registration order", _in_order(self._a, self._b)
        pairs, ties = pair_by_data_flow(self._models, self._fixed, (a, b), named + in_order)
        yield "the flow of data", pairs
        # Layers of one shape that get the same input, such as query and key, could be either way.
        for paths in (paths for paths in ties if len(pairs) == len(a) == len(b)):
            best = min(tried.values(), key=lambda pairing: pairing.cost)
            pairs = [pair for pair in best.pairs if pair[0].path not in self._settled]
            places = [n for n, (first, _) in enumerate(pairs) if first.path in paths][:4]
            for shuffled in permutations(places):
                moved = dict(zip(places, shuffled, strict=True))
                swapped = [(first, pairs[moved.get(n, n)][1]) for n, (first, _) in enumerate(pairs)]
                yield "the flow of data", swapped

    def _ambiguity(self, best: Pairing, tried: list[Pairing]) -> str | None:
        leaves = {call.path for each in self._models.reference.passes for call in each.calls}
        unreached = [
            (a, b)
            for a, b in best.pairs
            if a.path not in self._settled
            and common_name(a.path) != common_name(b.path)
            and _call_position(a, self._order_a)[1]
            and a.owner.rpartition(".")[0] not in leaves  # Else its parent uses it.
        ]
        for signature, layers in _by_signature([a for a, _ in unreached]).items():
            if len(layers) > 1:
                others = [b.path for a, b in unreached if a.signature == signature]
                return (
                    f"The example never reaches {listing([a.path for a in layers])}, so each could "
                    f"be any of {listing(others)}."
                )
        rivals = [p for p in tried if p is not best and p.cost == best.cost]
        if best.is_proven or best.method == "name" or not rivals:
            return None
        chosen = {a.path: b.path for a, b in best.pairs}
        open_ones = [
            f"{a.path} could be {chosen[a.path]} or {b.path}"
            for a, b in rivals[0].pairs
            if chosen.get(a.path, b.path) != b.path
        ]
        return f"No pairing gives the first model's outputs, and {listing(open_ones)}."


def _still_unpaired(layers: Layers, paired: set[str], settled_names: Collection[str]) -> Layers:
    unpaired = (layer for layer in layers if layer.path not in paired)
    return [layer for layer in unpaired if set(layer.entry_names).difference(settled_names)]


def _without_extra_constants(layers: Layers, others: Layers) -> Layers:
    """A constant that only one side keeps in its state must not shift the order of the rest."""
    own, other_side = _by_signature(layers), _by_signature(others)

    def is_extra(layer: WeightedLayer) -> bool:
        same_shape = [common_name(other.path) for other in other_side[layer.signature]]
        return (
            len(own[layer.signature]) > len(same_shape)
            and common_name(layer.path) not in same_shape
        )

    return [layer for layer in layers if not (layer.is_optional and is_extra(layer))]


def _call_order(orders: list[list[str]]) -> dict[str, int]:
    return {path: n for n, path in enumerate(dict.fromkeys(p for order in orders for p in order))}


def _call_position(layer: WeightedLayer, order: dict[str, int]) -> tuple[int, bool]:
    """Where it is first called, and whether that is really an ancestor's call."""
    path = layer.owner
    while path and path not in order:
        path = path.rpartition(".")[0]
    return (order.get(path, 0) if path or path == layer.owner else len(order)), path != layer.owner


def _by_signature(layers: Layers) -> dict[Any, Layers]:
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.signature].append(layer)
    return groups


def _in_order(a: Layers, b: Layers) -> LayerPairs:
    """The nth layer of each shape goes with the nth of that shape."""
    waiting = _by_signature(b)
    return [(layer, waiting[layer.signature].pop(0)) for layer in a if waiting[layer.signature]]


def _crossed_name_notes(pairs: LayerPairs, given: set[str]) -> list[str]:
    """Numbers say nothing, but a twin that uses a name for another layer is probably wrong."""
    names_in_b = {(b.path, b.signature) for _, b in pairs}
    crossed = [
        f"{a.path} is b's {b.path}"
        for a, b in pairs
        if a.path != b.path
        and (a.path, a.signature) in names_in_b
        and a.path not in given
        and not a.path.rpartition(".")[2].isdigit()
    ]
    note = f"The layers pair against their names: a's {listing(crossed)}."
    advice = "If that is a slip, mend the twin: loading by name would swap them."
    return [f"{note} {advice}"] if crossed else []
