"""Tells misnamed layers from a partial load that was meant, and suggests a `rename`.

Either leaves layers over in the source and in the model, and some may agree in shape. Two heads
for different tasks often have one such layer in common, so that alone is no evidence.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import takewhile

from neutral_train.utils.checks import listing
from neutral_train.weights.key_matching import KeyMatch
from neutral_train.weights.key_names import canonical_name, group_by_layer
from neutral_train.weights.renaming import Rename, prefixes_for

_MIN_MATCHES_BEYOND_CHANCE = 4  # Layers that agree in shape.
_MAX_LAYERS = 500  # The search is quadratic, and a prefix found in these serves for the rest.


def suggest_rename(keys: KeyMatch, unfilled: Collection[str], rename: Rename) -> str | None:
    """If the source evidently has `unfilled` weights under other names, give the fix."""
    if not keys.unused or set(unfilled) <= set(keys.targets.values()):
        return None
    unloaded = _UnloadedLayers(keys, unfilled)
    layers = unloaded.misnamed_layers()
    pairs = {n: t for layer in layers for n, t in unloaded.arrays_of(layer).items()}
    pairs |= unloaded.renamed_within_layers(pairs)
    if not pairs:
        return None
    given = dict(rename) if isinstance(rename, Mapping) else {}
    prefixes = prefixes_for(pairs, keys.loadable, given)
    text = f"The source has {listing(pairs, 3)} in the shapes of {listing(pairs.values(), 3)}."
    text += f" Did you mean rename={given | prefixes}?"
    if unloaded.ambiguous.intersection(layers):
        text += " Some of these layers have equal shapes, so check which is which."
    if keys.loadable:
        text += f" To leave them out on purpose, pass rename={given | dict.fromkeys(prefixes)}."
    return f"{text} Have your own function do that as well." if callable(rename) else text


class _UnloadedLayers:
    """The layers that were not loaded. `partners` pairs the source's with the model's."""

    def __init__(self, keys: KeyMatch, unfilled: Collection[str]) -> None:
        self._keys, wanted = keys, set(unfilled)
        spare = {n: each for n, each in keys.canonical.items() if n not in keys.loadable}
        self._saved = group_by_layer(spare)
        self._unfilled = group_by_layer({n: canonical_name(n) for n in keys.shapes if n in wanted})
        self._candidates = {
            layer: [other for other in self._unfilled if self._shapes_agree(layer, other)]
            for layer in list(self._saved)[:_MAX_LAYERS]
        }
        self.partners: dict[str, str] = {}
        self.ambiguous: set[str] = set()
        self._pair_up()

    def _shapes_agree(self, layer: str, other: str) -> bool:
        """One may lack a bias, but a bias alone says nothing."""
        saved, own = self._saved[layer], self._unfilled[other]
        shared = saved.keys() & own.keys()
        is_informative = bool(shared - {"bias"}) or saved.keys() == own.keys()
        return is_informative and all(self._keys.fits(saved[role], own[role]) for role in shared)

    def _pair_up(self) -> None:
        """Names with most in common go first. Equals pair in order, if the source has kept it."""
        scores = {
            a: {b: _shared_parts(a, b) for b in each}
            for a, each in self._candidates.items()
            if each
        }
        names, taken = list(self._keys.weights), set()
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
                self.ambiguous.add(layer)

    def arrays_of(self, layer: str) -> dict[str, str]:
        saved, own = self._saved[layer], self._unfilled[self.partners[layer]]
        return {name: own[role] for role, name in saved.items() if role in own}

    def misnamed_layers(self) -> list[str]:
        """The source's layers whose agreement with their partners is no chance."""
        partners, keys = self.partners, self._keys
        unmatched = self._unfilled.keys() - partners.values()
        position = {name: number for number, name in enumerate(keys.shapes)}
        last_loaded = max((position[name] for name in keys.loadable.values()), default=-1)
        blocks = Counter(_differing_prefixes(*pair) for pair in partners.items())

        def is_misnamed(layer: str, other: str) -> bool:
            old, new = _differing_prefixes(layer, other)
            fills_a_block = blocks[old, new] > 1 and not any(n.startswith(new) for n in unmatched)
            is_no_head = any(position[n] < last_loaded for n in self._unfilled[other].values())
            is_ambiguous = not unmatched.isdisjoint(self._candidates[layer])
            has_same_letters = _letters(layer) == _letters(other)
            return fills_a_block or has_same_letters or (is_no_head and not is_ambiguous)

        misnamed = [layer for layer, other in partners.items() if is_misnamed(layer, other)]
        are_all_misnamed = (
            not (keys.loadable or misnamed)
            or keys.has_gluon_names  # Such names differ for no reason at all.
            or len(partners) - len(misnamed) >= _MIN_MATCHES_BEYOND_CHANCE
            or self._pairs_everything()
        )
        return list(partners) if are_all_misnamed else misnamed

    def _pairs_everything(self) -> bool:
        """On both sides for one layer, and on either for several that stand together."""
        partners, shapes = self.partners, self._keys.shapes
        sides = [len(partners) == len(side) for side in (self._saved, self._unfilled)]
        if len(partners) > 1:
            return all(sides) or (any(sides) and len({p.rpartition(".")[0] for p in partners}) == 1)
        # A lazy layer has no shape yet, and so agrees with any.
        names = (name for layer in self._unfilled.values() for name in layer.values())
        return all(sides) and all(shapes[name] is not None for name in names)

    def renamed_within_layers(self, paired: Mapping[str, str]) -> dict[str, str]:
        """Pair the arrays that one layer has under other names, such as "kernel" and "weight"."""
        pairs = self._keys.targets | dict(paired)
        found = {}
        for layer in filter(self._unfilled.__contains__, self._saved):
            for name in self._saved[layer].values():
                for target in self._unfilled[layer].values():
                    is_informative = self._keys.shapes[target] not in (None, (), (1,))
                    is_free = name not in pairs and target not in pairs.values()
                    if is_informative and self._keys.fits(name, target) and is_free:
                        pairs[name] = found[name] = target
        return found


def _common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _shared_parts(first: str, second: str) -> int:
    """Count the parts that two paths share at their starts and at their ends."""
    a, b = first.split("."), second.split(".")
    return _common_prefix_length(a, b) + _common_prefix_length(a[::-1], b[::-1])


def _differing_prefixes(first: str, second: str) -> tuple[str, ...]:
    """ "encoder.0.conv" and "backbone.0.conv" differ in "encoder." and "backbone."."""
    paths = first.split("."), second.split(".")
    shared = _common_prefix_length(*(path[::-1] for path in paths))
    return tuple("".join(f"{part}." for part in path[: len(path) - shared]) for path in paths)


def _letters(path: str) -> str:
    return re.sub(r"[\W\d_]", "", path).lower()
