"""Pairs layers by what they are fed, for twins that agree neither in names nor in any order."""

from contextlib import suppress

from neutral_train.parity.entries import Pairs, for_b, map_entries
from neutral_train.parity.evidence import Evidence, Pass, Step, Values
from neutral_train.parity.forward import SameInputs
from neutral_train.parity.measure import Limits, are_alike
from neutral_train.parity.subject import Subject
from neutral_train.parity.units import Unit
from neutral_train.weights.weight_map import WeightMap


def follow_the_data(
    evidence: Evidence,
    subject: Subject,
    fixed: Pairs,
    free: tuple[list[Unit], list[Unit]],
    guesses: Pairs,
    limits: Limits,
) -> tuple[Pairs, list[set[str]]]:
    """Return the pairs, and the groups of the first model's layers that share an input."""
    follower = _Follower(evidence, subject, free, guesses, limits)
    called = {step.path for each in evidence.passes for step in each.steps}
    for a, b in guesses:  # What is never called as a layer of its own cannot be followed.
        if a.path not in called or b.path != b.layer or b.kind == "fused":
            follower.take(a, b)
    for theirs in reversed(evidence.probes):
        follower.run(theirs, fixed)
    for a, b in guesses:
        follower.take(a, b)
    for a in list(follower.free_a):
        for b in [unit for unit in follower.free_b if unit.signature == a.signature][:1]:
            follower.take(a, b)
    return follower.pairs, follower.ties


class _Follower:
    """Gives each layer of the second model a partner's weights just before it runs."""

    def __init__(
        self,
        evidence: Evidence,
        subject: Subject,
        free: tuple[list[Unit], list[Unit]],
        guesses: Pairs,
        limits: Limits,
    ) -> None:
        self._evidence, self._subject, self._limits = evidence, subject, limits
        self.free_a, self.free_b = map(list, free)
        self._guessed = {b.path: a for a, b in reversed(guesses)}
        self.pairs: Pairs = []
        self.ties: list[set[str]] = []

    def take(self, a: Unit, b: Unit) -> None:
        if any(a is unit for unit in self.free_a) and any(b is unit for unit in self.free_b):
            self.free_a.remove(a)
            self.free_b.remove(b)
            self.pairs.append((a, b))

    def _load(self, pairs: Pairs) -> None:
        mapped = map_entries(pairs, self._evidence.weights, WeightMap())
        self._subject.look.load(for_b(mapped.map, self._evidence.randomised, self._subject.units))

    def run(self, theirs: Pass, fixed: Pairs) -> None:
        self._load(fixed + self.pairs)
        self._partners = {b.path: a.path for a, b in fixed + self.pairs}
        self._guide = SameInputs(theirs, self._partners, self._limits)
        self._inputs = {step.path: step.input for step in reversed(theirs.steps)}
        with suppress(Exception):  # The pairs so far still tell where it went wrong.
            self._subject.trace(Pass(theirs.mode, True), self)

    def before(self, step: Step) -> Values | None:
        b = next((unit for unit in self.free_b if unit.path == step.path), None)
        if b is not None and (a := self._partner_for(b, step)) is not None:
            self.take(a, b)
            self._partners[b.path] = a.path
            self._load([(a, b)])
        return self._guide.before(step)

    def after(self, step: Step) -> Values | None:
        return self._guide.after(step)

    def _partner_for(self, b: Unit, step: Step) -> Unit | None:
        alike = [a for a in self.free_a if a.signature == b.signature and a.path in self._inputs]
        fed_alike = [
            a for a in alike if are_alike(self._inputs[a.path], step.input, self._limits.output)
        ]
        if len(fed_alike) > 1 and not any(fed_alike[0].path in tie for tie in self.ties):
            self.ties.append({a.path for a in fed_alike})
        if not fed_alike and sum(unit.signature == b.signature for unit in self.free_b) > len(
            alike
        ):
            return None  # The second model has one too many of these, and this may be it.
        options = fed_alike or alike
        return next(
            (a for a in options if a is self._guessed.get(b.path)), options[0] if options else None
        )
