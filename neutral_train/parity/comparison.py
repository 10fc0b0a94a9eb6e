"""The stages of a comparison. It ends with the first that differs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from neutral_train.backend.contracts import Shape
from neutral_train.errors import UsageError
from neutral_train.parity import static_stages as static
from neutral_train.parity.causes import first_divergence
from neutral_train.parity.compiled import compiled_divergence
from neutral_train.parity.entries import for_b
from neutral_train.parity.evidence import Evidence, Training, Weights
from neutral_train.parity.forward import Outcome, run_beside
from neutral_train.parity.pairing import Search, limits_for, search
from neutral_train.parity.recording import MODES, evidence_of, is_recording
from neutral_train.parity.report import OUTPUT, Divergence, Measurement, Report
from neutral_train.parity.subject import Subject
from neutral_train.parity.training_run import OWN_LOSS, PROJECTION
from neutral_train.parity.training_stages import TrainingStages
from neutral_train.parity.units import Unit
from neutral_train.utils.checks import check_choice, listing
from neutral_train.weights.weight_map import as_weight_map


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
        steps: How many SGD updates to compare. A recording keeps its own number.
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
    subject = Subject.twin_of(evidence, b, _loss_for_b(evidence, loss_b))
    own = subject.look.weights()
    is_judged = weights == "own" or (
        weights == "auto" and static.seem_transferred(evidence.weights, own)
    )

    def work() -> Report:
        return _Comparison(evidence, subject, search(evidence, subject, given)).run(own, is_judged)

    return subject.examine(work)


def _loss_for_b(evidence: Evidence, given: Any) -> Any:
    if evidence.training is None and given is not None:
        raise UsageError(
            "A loss is compared in train mode, and the first model has no pass in it. Leave "
            f"loss_fn out, or add 'train' to modes. {' '.join(evidence.notes)}".strip()
        )
    recorded = None if evidence.training is None else evidence.training.loss_name
    if recorded == PROJECTION and given is not None:
        raise UsageError(
            "The recording was made without a loss. Leave loss_fn out, or record again."
        )
    if recorded == OWN_LOSS and given is None:
        raise UsageError("The recording was made with a loss function. Pass its twin as loss_fn.")
    return recorded if given is None and recorded != PROJECTION else given


class _Comparison:
    def __init__(self, evidence: Evidence, subject: Subject, found: Search) -> None:
        self._evidence, self._subject = evidence, subject
        self._found, self._pairing = found, found.best
        self._report = Report(evidence.title, subject.title)

    def run(self, own: Weights, are_own_judged: bool) -> Report:
        report, pairing, training = self._report, self._pairing, self._evidence.training
        self._add_notes()
        self._stage("structure", static.structure(self._found))
        if not report.ok:
            return report
        # These come together, so that the plot has the errors even where a setting gives it away.
        self._stage("settings", static.settings(pairing))
        report.notes += static.harmless_settings(pairing)
        expected = self._for_b(self._evidence.weights)
        if are_own_judged:
            limit = 1e-3 if self._subject.own_type == "float16" else 1e-6
            self._stage("weights", static.weights(pairing, expected, own, limit))
        elif own or expected:
            report.notes.append(
                "b has weights of its own. It was compared with a's in their place."
            )
            report.notes += static.other_constants(pairing, expected, own)
        self._stage("forward", [self._forward()])
        if report.ok and (
            self._evidence.is_compiled or self._subject.look.inspector.compiled_paths()
        ):
            self._stage("compiled", [self._compiled()])
        if report.ok and training is not None:
            self._train(training)
        return report

    def _stage(self, name: str, found: Iterable[Divergence | None]) -> None:
        report, divergences = self._report, [each for each in found if each is not None]
        said = {(each.a, each.b, each.cause) for each in report.divergences}
        report.divergences += [d for d in divergences if (d.a, d.b, d.cause) not in said]
        report.passed += [] if divergences else [name]

    def _for_b(self, weights: Weights) -> Weights:
        return for_b(self._pairing.mapped.map, weights, self._subject.units)

    def _add_notes(self) -> None:
        evidence, report, pairing = self._evidence, self._report, self._pairing
        report.notes += [f"The layers are paired by {pairing.method}.", *pairing.mapped.map.notes]
        report.notes += dict.fromkeys([*evidence.notes, *filter(None, [self._found.doubt])])
        rates = [each.theirs.dropout + each.guided.dropout for each in pairing.outcomes]
        if any(rates) or any(unit.settings.get("dropout") for unit in evidence.units):
            report.notes.append(
                "Dropout was switched off in both, and only its rates and places compared."
            )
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

    def _forward(self) -> Divergence | None:
        pairing, evidence = self._pairing, self._evidence
        limits, outcomes = limits_for(evidence, self._subject), list(pairing.outcomes)
        # Random weights come first: fresh ones may hide an earlier fault.
        for theirs in (
            each for each in evidence.passes if not each.is_randomised or each.scale != 1
        ):
            weights = self._for_b(evidence.randomised if theirs.is_randomised else evidence.weights)
            outcomes.append(run_beside(self._subject, theirs, weights, pairing.partners, limits))
        self._report.measurements += [each for o in outcomes for each in _measurements(o)]
        paired = set(pairing.partners.values()), set(pairing.partners)
        for outcome in outcomes:
            if found := first_divergence(outcome, evidence.example, paired):
                is_large = outcome.theirs.scale != 1
                return replace(
                    found, cause=found.cause + " This shows on large inputs only." * is_large
                )
        return None

    def _compiled(self) -> Divergence | None:
        evidence, start = self._evidence, self._for_b(self._evidence.randomised)
        return evidence.when_compiled or compiled_divergence(
            self._subject, start, evidence.probes, "b"
        )

    def _train(self, training: Training) -> None:
        report = self._report
        stages = TrainingStages(self._evidence, training, self._subject, self._pairing, report)
        found = stages.loss()
        if training.loss_name != PROJECTION:
            self._stage("loss", [found])
        if not report.ok:
            return
        found = stages.gradients()
        if found is not None and (known := stages.known_fault(found)):
            report.known.append(known)
            return
        self._stage("gradients", [found])
        if report.ok and training.losses:
            self._stage("updates", [stages.updates()])


def _shapes(unit: Unit) -> list[Shape]:
    return [entry.shape for entry in unit.entries.values()]


def _measurements(outcome: Outcome) -> Iterator[Measurement]:
    theirs = outcome.theirs
    what = "random weights" if theirs.is_randomised else "own weights"
    series = f"{theirs.mode}, {what if theirs.scale == 1 else 'large inputs'}"
    for each in outcome.meetings:
        options = [(each.output_error, each.limit)]
        if not (outcome.forgives_inputs and each.input_differs):
            options.append((each.input_error, each.input_limit))
        worst = max(options, key=lambda option: option[0] / option[1])
        if math.isfinite(worst[0]) or not outcome.outputs_agree:
            yield Measurement("forward", series, each.a.path, each.b.path, *worst)
    yield Measurement("forward", series, OUTPUT, OUTPUT, outcome.output_error, outcome.limit)
