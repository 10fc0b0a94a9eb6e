"""Tells a slip in naming from a partial load that was meant.

Either leaves layers over in the source and in the model, and some may agree in shape. Two heads
for different tasks often have one such layer in common, so that alone is no evidence.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import takewhile

from neutral_train.checkpoint.validate import shape_fits
from neutral_train.utils.checks import listing
from neutral_train.weights.placing import Placing
from neutral_train.weights.renaming import Rename, prefixes_for
from neutral_train.weights.spelling import by_layer, plain_name

_TOO_MANY_FOR_CHANCE = 4  # Layers that agree in shape.
_MOST_LAYERS = 500  # The search is quadratic, and a prefix found in these serves for the rest.


def naming_slip(placing: Placing, unfilled: Collection[str], rename: Rename) -> str | None:
    """If the source evidently has `unfilled` weights under other names, give the fix."""
    if not placing.unused or set(unfilled) <= set(placing.places.values()):
        return None
    leftovers = _Leftovers(placing, unfilled)
    layers = leftovers.evident_layers()
    pairs = {n: t for layer in layers for n, t in leftovers.arrays_of(layer).items()}
    pairs |= leftovers.in_one_layer(pairs)
    if not pairs:
        return None
    given = dict(rename) if isinstance(rename, Mapping) else {}
    prefixes = prefixes_for(pairs, placing.fitting, given)
    text = f"The source has {listing(pairs, 3)} in the shapes of {listing(pairs.values(), 3)}."
    text += f" Did you mean rename={given | prefixes}?"
    if leftovers.toss_ups.intersection(layers):
        text += " Some of these layers have equal shapes, so check which is which."
    if placing.fitting:
        text += f" To leave them out on purpose, pass rename={given | dict.fromkeys(prefixes)}."
    return f"{text} Have your own function do that as well." if callable(rename) else text


class _Leftovers:
    """The layers that were not loaded. `partners` pairs the source's with the model's."""

    def __init__(self, placing: Placing, unfilled: Collection[str]) -> None:
        self._placing, open_names = placing, set(unfilled)
        spare = {n: each for n, each in placing.spellings.items() if n not in placing.fitting}
        self._saved = by_layer(spare)
        self._open = by_layer({n: plain_name(n) for n in placing.shapes if n in open_names})
        self._options = {
            layer: [other for other in self._open if self._agree(layer, other)]
            for layer in list(self._saved)[:_MOST_LAYERS]
        }
        self.partners: dict[str, str] = {}
        self.toss_ups: set[str] = set()
        self._pair_up()

    def _fits(self, name: str, target: str) -> bool:
        return shape_fits(self._placing.shapes[target], self._placing.weights[name])

    def _agree(self, layer: str, other: str) -> bool:
        """One may lack a bias, but a bias alone says nothing."""
        saved, own = self._saved[layer], self._open[other]
        shared = saved.keys() & own.keys()
        is_telling = bool(shared - {"bias"}) or saved.keys() == own.keys()
        return is_telling and all(self._fits(saved[role], own[role]) for role in shared)

    def _pair_up(self) -> None:
        """Names with most in common go first. Equals pair in order, if the source has kept it."""
        scores = {
            a: {b: _in_common(a, b) for b in each} for a, each in self._options.items() if each
        }
        names, taken = list(self._placing.weights), set()
        is_alphabetical = names == sorted(names)
        for layer in sorted(scores, key=lambda each: -max(scores[each].values())):
            free = {other: score for other, score in scores[layer].items() if other not in taken}
            most = max(free.values(), default=0)
            best = [other for other in free if free[other] == most]
            if is_alphabetical:
                best.sort(key=lambda other: -SequenceMatcher(None, layer, other).ratio())
            if best:
                self.partners[layer] = best[0]
                taken.add(best[0])
            if best[1:]:
                self.toss_ups.add(layer)

    def arrays_of(self, layer: str) -> dict[str, str]:
        saved, own = self._saved[layer], self._open[self.partners[layer]]
        return {name: own[role] for role, name in saved.items() if role in own}

    def evident_layers(self) -> list[str]:
        """The source's layers whose agreement with their partners is no chance."""
        partners, placing = self.partners, self._placing
        unmatched = self._open.keys() - partners.values()
        position = {name: number for number, name in enumerate(placing.shapes)}
        last_loaded = max((position[name] for name in placing.fitting.values()), default=-1)
        blocks = Counter(_differing_starts(*pair) for pair in partners.items())

        def is_evident(layer: str, other: str) -> bool:
            old, new = _differing_starts(layer, other)
            fills_a_block = blocks[old, new] > 1 and not any(n.startswith(new) for n in unmatched)
            is_no_head = min(position[name] for name in self._open[other].values()) < last_loaded
            has_rivals = not unmatched.isdisjoint(self._options[layer])
            is_respelt = _letters(layer) == _letters(other)
            return fills_a_block or is_respelt or (is_no_head and not has_rivals)

        evident = [layer for layer, other in partners.items() if is_evident(layer, other)]
        are_all_evident = (
            not (placing.fitting or evident)
            or placing.has_counters  # Such names differ for no reason at all.
            or len(partners) - len(evident) >= _TOO_MANY_FOR_CHANCE
            or self._leaves_nothing_over()
        )
        return list(partners) if are_all_evident else evident

    def _leaves_nothing_over(self) -> bool:
        """On both sides for one layer, and on either for several that stand together."""
        partners, shapes = self.partners, self._placing.shapes
        sides = [len(partners) == len(side) for side in (self._saved, self._open)]
        if len(partners) > 1:
            return all(sides) or (any(sides) and len({p.rpartition(".")[0] for p in partners}) == 1)
        # A lazy layer has no shape yet, and so agrees with any.
        names = (name for layer in self._open.values() for name in layer.values())
        return all(sides) and all(shapes[name] is not None for name in names)

    def in_one_layer(self, paired: Mapping[str, str]) -> dict[str, str]:
        """Pair the arrays that one layer has under other names, such as "kernel" and "weight"."""
        pairs = self._placing.places | dict(paired)
        found = {}
        for layer in filter(self._open.__contains__, self._saved):
            for name in self._saved[layer].values():
                for target in self._open[layer].values():
                    is_telling = self._placing.shapes[target] not in (None, (), (1,))
                    is_free = name not in pairs and target not in pairs.values()
                    if is_telling and self._fits(name, target) and is_free:
                        pairs[name] = found[name] = target
        return found


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _in_common(first: str, second: str) -> int:
    """Count the parts that two paths share at their starts and at their ends."""
    a, b = first.split("."), second.split(".")
    return _shared(a, b) + _shared(a[::-1], b[::-1])


def _differing_starts(first: str, second: str) -> tuple[str, ...]:
    """ "encoder.0.conv" and "backbone.0.conv" differ in "encoder." and "backbone."."""
    paths = first.split("."), second.split(".")
    shared = _shared(*(path[::-1] for path in paths))
    return tuple("".join(f"{part}." for part in path[: len(path) - shared]) for path in paths)


def _letters(path: str) -> str:
    return re.sub(r"[\W\d_]", "", path).lower()
