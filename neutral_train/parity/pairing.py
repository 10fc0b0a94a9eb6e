"""Pairs the units of two models, and proves it: with random weights, only the right way agrees."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any

from neutral_train.backend.weight_names import common_name
from neutral_train.parity.data_flow import follow_the_data
from neutral_train.parity.entries import Mapped, Pairs, for_b, map_entries
from neutral_train.parity.evidence import Evidence, Pass
from neutral_train.parity.forward import Outcome, run_beside
from neutral_train.parity.measure import LIMITS, Limits, for_images
from neutral_train.parity.subject import Subject
from neutral_train.parity.units import Unit, with_projections_apart
from neutral_train.utils.checks import listing
from neutral_train.weights.carrying import resolved
from neutral_train.weights.weight_map import WeightMap

_MOST_TRIALS = 60


@dataclass
class Pairing:
    method: str
    pairs: Pairs
    mapped: Mapped
    outcomes: list[Outcome]  # Of the passes with random weights.

    @property
    def partners(self) -> dict[str, str]:
        return {b.path: a.path for a, b in self.pairs if a.path == a.layer and b.path == b.layer}

    @property
    def is_proven(self) -> bool:
        return all(outcome.outputs_agree for outcome in self.outcomes)

    @property
    def badness(self) -> tuple[bool, int, int]:
        faults = sum(outcome.num_faults for outcome in self.outcomes)
        return not self.is_proven, len(self.mapped.faults), faults


@dataclass
class Search:
    best: Pairing
    lone_a: list[Unit]  # Those that have no partner, in the order that they are called.
    lone_b: list[Unit]
    doubt: str | None = None  # Why the pairing is ambiguous, with the candidates.
    guessed: Sequence[tuple[Unit, Unit]] = ()  # Pairs that no proof, name or shape decides.


def limits_for(evidence: Evidence, subject: Subject) -> Limits:
    found = evidence.passes[-1]
    arrays = [*found.outputs, *(step.input for step in found.steps if step.input is not None)]
    longest = max((max(each.shape[2:]) for each in arrays if each.ndim == 4), default=0)
    is_narrow = "float32" in (evidence.float_type, subject.float_type)
    return for_images(LIMITS["float32" if is_narrow else "float64"], longest)


def search(evidence: Evidence, subject: Subject, given: WeightMap) -> Search:
    return _Searcher(evidence, subject, given).run()


class _Searcher:
    def __init__(self, evidence: Evidence, subject: Subject, given: WeightMap) -> None:
        self._evidence, self._subject = evidence, subject
        self._probes = evidence.probes
        self._limits = limits_for(evidence, subject)
        sides = [evidence.units, subject.units]
        self._given = resolved(
            given, *([e.name for u in side for e in u.entries.values()] for side in sides)
        )
        for n, side in enumerate(sides):
            fused = {unit.signature for unit in side if unit.kind == "fused"}
            if fused - {unit.signature for unit in sides[1 - n]}:
                sides[n] = with_projections_apart(side)
        self._fixed, (self._a, self._b) = self._settle_what_is_given(sides)
        self._order_a = _call_order([each.order for each in reversed(self._probes)])
        self._order_b = _call_order(
            [self._calls_of_b(each.mode) for each in reversed(self._probes)]
        )

    def _settle_what_is_given(self, sides: list[list[Unit]]) -> tuple[Pairs, list[list[Unit]]]:
        given = self._given
        a_of, b_of = ({e.name: u for u in side for e in u.entries.values()} for side in sides)
        fixed = {
            a_of[s].path: (a_of[s], b_of[t]) for s, t in given.items() if s in a_of and t in b_of
        }
        a = _left(sides[0], set(fixed), given.ignored)
        b = _left(sides[1], {unit.path for _, unit in fixed.values()}, given.filled)
        return list(fixed.values()), [
            _without_extra_constants(a, b),
            _without_extra_constants(b, a),
        ]

    def _calls_of_b(self, mode: str) -> list[str]:
        found = Pass(mode, False)
        try:
            return self._subject.trace(found).order
        except Exception:
            return found.order

    def _judge(self, method: str, pairs: Pairs) -> Pairing:
        evidence, subject = self._evidence, self._subject
        pairs = sorted(self._fixed + pairs, key=lambda pair: _position(pair[0], self._order_a))
        pairing = Pairing(method, pairs, map_entries(pairs, evidence.weights, self._given), [])
        weights = for_b(pairing.mapped.map, evidence.randomised, subject.units)
        pairing.outcomes = [
            run_beside(subject, each, weights, pairing.partners, self._limits)
            for each in self._probes
        ]
        return pairing

    def run(self) -> Search:
        a = sorted(self._a, key=lambda unit: _position(unit, self._order_a))
        b = sorted(self._b, key=lambda unit: _position(unit, self._order_b))
        tried: dict[frozenset[Any], Pairing] = {}
        for method, pairs in islice(self._candidates(a, b, tried), _MOST_TRIALS):
            key = frozenset((first.path, second.path) for first, second in pairs)
            if key not in tried:
                tried[key] = self._judge(method if a or not self._given else "the given map", pairs)
                if tried[key].is_proven and not tried[key].mapped.faults:
                    break
        best = min(tried.values(), key=lambda pairing: pairing.badness)
        best.mapped.map.notes += _against_the_names(best.pairs, self._fixed)
        lone_a, lone_b = (
            [u for u in side if not u.is_optional and all(u is not pair[n] for pair in best.pairs)]
            for n, side in enumerate((a, b))
        )
        alike = Counter(unit.signature for unit in a)
        guessed = [
            (first, second)
            for first, second in ([] if best.is_proven else best.pairs)
            if all(first is not given for given, _ in self._fixed)
            and alike[first.signature] > 1
            and common_name(first.path) != common_name(second.path)
        ]
        return Search(best, lone_a, lone_b, self._doubt(best, list(tried.values())), guessed)

    def _candidates(
        self, a: list[Unit], b: list[Unit], tried: dict[Any, Pairing]
    ) -> Iterator[tuple[str, Pairs]]:
        by_name = {(common_name(unit.path), unit.signature): unit for unit in b}
        named = [
            (u, by_name[key]) for u in a if (key := (common_name(u.path), u.signature)) in by_name
        ]
        if len(named) == len(a) == len(b):
            yield "name", named
        in_order = _in_order(a, b)
        if len(in_order) == len(a) == len(b):
            yield "execution order", in_order
            yield "registration order", _in_order(self._a, self._b)
        pairs, ties = follow_the_data(
            self._evidence, self._subject, self._fixed, (a, b), named + in_order, self._limits
        )
        yield "the flow of data", pairs
        # Layers of one shape that get the same input, such as query and key, could be either way.
        for paths in (paths for paths in ties if len(pairs) == len(a) == len(b)):
            pairs = [
                pair
                for pair in min(tried.values(), key=lambda p: p.badness).pairs
                if pair not in self._fixed
            ]
            places = [n for n, (first, _) in enumerate(pairs) if first.path in paths][:4]
            for shuffled in permutations(places):
                moved = dict(zip(places, shuffled, strict=True))
                yield (
                    "the flow of data",
                    [(first, pairs[moved.get(n, n)][1]) for n, (first, _) in enumerate(pairs)],
                )

    def _doubt(self, best: Pairing, tried: list[Pairing]) -> str | None:
        idle = [
            (a, b)
            for a, b in best.pairs
            if (a, b) not in self._fixed
            and common_name(a.path) != common_name(b.path)
            and _position(a, self._order_a)[1]
            and not _is_used_by_its_parent(a, self._evidence)
        ]
        for signature, units in _by_signature([a for a, _ in idle]).items():
            if len(units) > 1:
                others = [b.path for a, b in idle if a.signature == signature]
                return (
                    f"The example never reaches {listing([u.path for u in units])}, so each could "
                    f"be any of {listing(others)}."
                )
        rivals = [p for p in tried if p is not best and p.badness == best.badness]
        if best.is_proven or best.method == "name" or not rivals:
            return None
        chosen = {a.path: b.path for a, b in best.pairs}
        open_ones = [
            f"{a.path} could be {chosen[a.path]} or {b.path}"
            for a, b in rivals[0].pairs
            if chosen.get(a.path, b.path) != b.path
        ]
        return f"No pairing gives the first model's outputs, and {listing(open_ones)}."


def _left(units: list[Unit], paired: set[str], settled_names: Collection[str]) -> list[Unit]:
    unpaired = (unit for unit in units if unit.path not in paired)
    return [u for u in unpaired if any(e.name not in settled_names for e in u.entries.values())]


def _without_extra_constants(units: list[Unit], others: list[Unit]) -> list[Unit]:
    """A constant that only one side keeps in its state must not shift the order of the rest."""
    own, theirs = _by_signature(units), _by_signature(others)

    def is_extra(unit: Unit) -> bool:
        alike = [common_name(other.path) for other in theirs[unit.signature]]
        return len(own[unit.signature]) > len(alike) and common_name(unit.path) not in alike

    return [unit for unit in units if not (unit.is_optional and is_extra(unit))]


def _call_order(orders: list[list[str]]) -> dict[str, int]:
    return {path: n for n, path in enumerate(dict.fromkeys(p for order in orders for p in order))}


def _position(unit: Unit, order: dict[str, int]) -> tuple[int, bool]:
    """Where it is first called, and whether that is really an ancestor's call."""
    path = unit.layer
    while path and path not in order:
        path = path.rpartition(".")[0]
    return (order.get(path, 0) if path or path == unit.layer else len(order)), path != unit.layer


def _is_used_by_its_parent(unit: Unit, evidence: Evidence) -> bool:
    leaves = {step.path for each in evidence.passes for step in each.steps}
    return unit.layer.rpartition(".")[0] in leaves


def _by_signature(units: list[Unit]) -> dict[Any, list[Unit]]:
    groups = defaultdict(list)
    for unit in units:
        groups[unit.signature].append(unit)
    return groups


def _in_order(a: list[Unit], b: list[Unit]) -> Pairs:
    """The nth unit of each shape goes with the nth of that shape."""
    waiting = _by_signature(b)
    return [(unit, waiting[unit.signature].pop(0)) for unit in a if waiting[unit.signature]]


def _against_the_names(pairs: Pairs, given: Pairs) -> list[str]:
    """Numbers say nothing, but a twin that uses a name for another layer has probably slipped."""
    names_in_b = {(b.path, b.signature) for _, b in pairs}
    crossed = [
        f"{a.path} is b's {b.path}"
        for a, b in pairs
        if a.path != b.path
        and (a.path, a.signature) in names_in_b
        and (a, b) not in given
        and not a.path.rpartition(".")[2].isdigit()
    ]
    note = f"The layers pair against their names: a's {listing(crossed)}."
    advice = "If that is a slip, mend the twin: loading by name would swap them."
    return [f"{note} {advice}"] if crossed else []
