"""The stages of a comparison. It ends with the first that differs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from neutral_train._checks import check_choice, listing
from neutral_train.errors import UsageError
from neutral_train.parity._causes import OUTPUT, differing_settings, first_divergence
from neutral_train.parity._compiled import compiled_divergence
from neutral_train.parity._entries import for_b
from neutral_train.parity._evidence import Evidence, Pass, Weights
from neutral_train.parity._forward import Outcome, run_beside
from neutral_train.parity._measure import error
from neutral_train.parity._pairing import Search, limits_for, search
from neutral_train.parity._recording import MODES, evidence_of, is_recording
from neutral_train.parity._report import Divergence, Measurement, Report
from neutral_train.parity._subject import Subject
from neutral_train.parity._training import PROJECTION
from neutral_train.parity._training_stages import TrainingStages
from neutral_train.weights._weight_map import as_weight_map, whole_name

# These differ whatever surrounds the layer. A padding, say, may be made up for outside it.
_DECISIVE = ("epsilon", "momentum", "dropout", "function")


def compare(
    a: Any,
    b: Any,
    example: Any = None,
    *,
    loss_fn: Any = None,
    targets: Any = None,
    steps: int = 5,
    weight_map: Any = None,
    weights: str = "auto",
    modes: Sequence[str] = MODES,
) -> Report:
    """Find the first place where `b` differs from `a`, a model or a recording. Neither changes.

    Args:
        example: The input, in NumPy arrays. Several go in a tuple.
        loss_fn: A named loss, or a pair of functions `f(output, *targets)`, one for each model.
            With None, the gradients are of a random weighting of the outputs.
        targets: The loss's further arguments: an array or a tuple.
        steps: How many SGD updates to compare.
        weight_map: A `WeightMap`, its file or a dict, for what does not pair by itself.
        weights: "own" checks that b holds a's weights. "copy" compares with a's in their place.
            "auto" is "own" if b seems to have been given a's.
        modes: Leave "eval" or "train" out where the twins are not meant to agree in it.
    """
    check_choice("weights", weights, ("auto", "own", "copy"))
    given = as_weight_map(weight_map)
    is_pair = isinstance(loss_fn, (tuple, list)) and len(loss_fn) == 2
    loss_a, loss_b = loss_fn if is_pair else (loss_fn, loss_fn)
    if is_recording(b):
        raise UsageError("Only the first of the two can be a recording. Swap them.")
    evidence = evidence_of(a, example, loss_a, targets, steps, modes)
    own_modes = tuple(dict.fromkeys(each.mode for each in evidence.passes))
    subject = Subject(b, evidence.example, own_modes, _loss_for_b(evidence, loss_b))

    own = subject.look.weights()

    def work() -> Report:
        return _Comparison(evidence, subject, search(evidence, subject, given), own, weights).run()

    return subject.examine(work)


def _loss_for_b(evidence: Evidence, given: Any) -> Any:
    recorded = None if evidence.training is None else evidence.training.loss_name
    if recorded == PROJECTION and given is not None:
        raise UsageError(
            "The recording was made without a loss. Leave loss_fn out, or record again."
        )
    if recorded == "own" and given is None:
        raise UsageError("The recording was made with a loss function. Pass its twin as loss_fn.")
    return recorded if given is None and recorded != PROJECTION else given


class _Comparison:
    def __init__(
        self, evidence: Evidence, subject: Subject, found: Search, own: Weights, weights: str
    ) -> None:
        self._evidence, self._subject, self._found, self._pairing = (
            evidence,
            subject,
            found,
            found.best,
        )
        self._own, self._weights = own, weights
        self._report = Report(evidence.title, subject.title)

    def run(self) -> Report:
        report, training = self._report, self._evidence.training
        self._add_notes()
        # These come together, so that the plot has the errors even where a setting gives it away.
        is_whole = self._stage("structure", list(self._structure()))
        if is_whole:
            self._stage("settings", list(self._settings()))
            self._stage("weights", list(self._own_weights()) if self._uses_own_weights() else None)
            self._stage("forward", self._forward())
        if report.ok:
            self._stage("compiled", self._compiled())
        if report.ok and training is not None:
            stages = TrainingStages(self._evidence, training, self._subject, self._pairing, report)
            checks = {"loss": stages.loss, "gradients": stages.gradients, "updates": stages.updates}
            for name, check in checks.items():
                if report.ok and (name != "updates" or training.losses):
                    found = list(filter(None, [check()]))
                    has_no_loss = name == "loss" and training.loss_name == PROJECTION
                    self._stage(name, None if has_no_loss else found)
        return report

    def _stage(self, name: str, divergences: list[Divergence] | None) -> bool:
        """None stands for a stage that does not apply."""
        said = {(each.a, each.b, each.cause) for each in self._report.divergences}
        self._report.divergences += [
            d for d in divergences or () if (d.a, d.b, d.cause) not in said
        ]
        self._report.passed += [name] * (divergences == [])
        return not divergences

    def _add_notes(self) -> None:
        evidence, report, pairing = self._evidence, self._report, self._pairing
        report.notes += [f"The layers are paired by {pairing.method}.", *pairing.mapped.map.notes]
        report.notes += dict.fromkeys([*evidence.notes, *filter(None, [self._found.doubt])])
        rates = [each.theirs.dropout + each.guided.dropout for each in pairing.outcomes]
        if any(rates) or any(unit.settings.get("dropout") for unit in evidence.units):
            report.notes.append("Dropout was switched off in both, and only its rates compared.")
        for side, float_type in (("a", evidence.float_type), ("b", self._subject.float_type)):
            if float_type != "float64" and self._subject.failure is None:
                report.notes.append(
                    f"{side} does not run in float64, so the tolerances are float32's."
                )
        if groups := [
            a.path for a, b in pairing.pairs if a.kind == "group_norm" and _shapes(a) != _shapes(b)
        ]:
            report.known.append(
                f"{listing(groups, 3)}: Gluon's GroupNorm has a scale and a shift for each group, "
                "and PyTorch's for each channel. They train differently, and were frozen for the "
                "updates."
            )

    def _structure(self) -> Iterator[Divergence]:
        lone_a, lone_b = self._found.lone_a, self._found.lone_b
        if lone_a and lone_b:
            a, b = lone_a[0], lone_b[0]
            cause = f"The shapes differ: a has {a}, and b has {b}. {differing_settings(a, b) or ''}"
            yield Divergence(a.path, b.path, "structure", math.inf, cause.strip())
        elif lone_a or lone_b:
            for unit in lone_a:
                cause = f"A layer is missing from b: a's {unit} has no counterpart."
                yield Divergence(unit.path, None, "structure", math.inf, cause)
            for unit in lone_b:
                cause = f"A layer is missing from a: b's {unit} has no counterpart."
                yield Divergence(None, unit.path, "structure", math.inf, cause)
        for a, b, fault, _ in self._pairing.mapped.faults:
            yield Divergence(a.path, b.path, "structure", math.inf, fault)

    def _settings(self) -> Iterator[Divergence]:
        for a, b in self._pairing.pairs:
            if cause := differing_settings(a, b, _DECISIVE):
                errors = (
                    m.output_error
                    for o in self._pairing.outcomes
                    for m in o.meetings
                    if m.a.path == a.path
                )
                yield Divergence(a.path, b.path, "settings", max(errors, default=0.0), cause)
        for outcome in self._pairing.outcomes:
            if outcome.outputs_agree and (found := _other_dropout(outcome.theirs, outcome.guided)):
                yield found
                return

    def _own_weights(self) -> Iterator[Divergence]:
        expected = self._expected()
        for a, b in self._pairing.pairs:
            names = [whole_name(entry.name) for entry in b.entries.values()]
            errors = {n: error(expected[n], self._own.get(n)) for n in names if n in expected}
            if b.settings.get("ignores_scale"):
                errors.pop(b.entries["weight"].name, None)
            if (distance := max(errors.values(), default=0.0)) > (
                1e-3 if self._subject.own_type == "float16" else 1e-6
            ):
                cause = (
                    f"b's {max(errors, key=errors.__getitem__)} holds other values than a's. Call "
                    "nt.parity.transfer, or pass weights='copy' to compare only the code."
                )
                yield Divergence(a.path, b.path, "weights", distance, cause)

    def _expected(self) -> Weights:
        return for_b(self._pairing.mapped.map, self._evidence.weights, self._subject.units)

    def _uses_own_weights(self) -> bool:
        if self._weights != "auto":
            return self._weights == "own"
        drawn = [
            each
            for each in self._evidence.weights.values()
            if each.size > 3 and each.dtype.kind == "f" and np.ptp(each)
        ]
        ours = [each.ravel() for each in self._own.values()]
        num_shared = sum(
            any(
                w.size == each.size and np.mean(np.abs(w - each.ravel()) <= 0.1 * np.abs(w)) > 0.7
                for w in ours
            )
            for each in drawn
        )
        if drawn and 2 * num_shared < len(drawn):
            self._report.notes.append(
                "b has weights of its own. It was compared with a's in their place."
            )
            return False
        return bool(drawn)

    def _forward(self) -> list[Divergence]:
        pairing, evidence = self._pairing, self._evidence
        limits, outcomes = limits_for(evidence, self._subject), list(pairing.outcomes)
        if own := [each for each in evidence.passes if not each.is_randomised]:
            outcomes.insert(
                0, run_beside(self._subject, own[0], self._expected(), pairing.partners, limits)
            )
        paired = set(pairing.partners.values()), set(pairing.partners)
        for outcome in outcomes:
            self._report.measurements += _measurements(outcome)
        # Random weights first: fresh ones may hide an earlier fault.
        ordered = sorted(outcomes, key=lambda outcome: not outcome.theirs.is_randomised)
        found = (first_divergence(outcome, evidence.example, paired) for outcome in ordered)
        return [each for each in [next(filter(None, found), None)] if each]

    def _compiled(self) -> list[Divergence] | None:
        evidence, subject = self._evidence, self._subject
        start = for_b(self._pairing.mapped.map, evidence.randomised, subject.units)
        found = evidence.when_compiled or compiled_divergence(subject, start, evidence.passes, "b")
        return (
            [found]
            if found
            else []
            if evidence.is_compiled or subject.look.inspector.compiled_paths()
            else None
        )


def _shapes(unit: Any) -> list[Any]:
    return [entry.shape for entry in unit.entries.values()]


def _measurements(outcome: Outcome) -> Iterator[Measurement]:
    theirs = outcome.theirs
    series = f"{theirs.mode}, {'random' if theirs.is_randomised else 'own'} weights"
    for each in outcome.meetings:
        options = [(each.output_error, each.limit)]
        if not (outcome.outputs_agree and each.input_differs):
            options.append((each.input_error, each.input_limit))
        worst = max(options, key=lambda option: option[0] / option[1])
        yield Measurement("forward", series, each.a.path, each.b.path, *worst)
    yield Measurement("forward", series, OUTPUT, OUTPUT, outcome.output_error, outcome.limit)


def _other_dropout(theirs: Pass, ours: Pass) -> Divergence | None:
    rates = [sorted(round(rate, 6) for rate in side.dropout) for side in (theirs, ours)]
    if rates[0] == rates[1]:
        return None
    layers = [
        [s for s in side.steps if s.kind == "dropout" and s.settings["rate"]]
        for side in (theirs, ours)
    ]
    while all(layers) and layers[0][0].settings == layers[1][0].settings:
        layers = [side[1:] for side in layers]
    a, b = (side[0].path if side else None for side in layers)
    cause = (
        f"In {theirs.mode} mode the dropout rates are {rates[0] or 'none'} in a, and "
        f"{rates[1] or 'none'} in b."
    )
    return Divergence(a, b, "settings", 0.0, cause, theirs.mode)
