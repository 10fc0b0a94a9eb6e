"""Compares the loss, the gradients and the updates."""

import math
from collections.abc import Iterator

import numpy as np

from neutral_train.debug.model_probe import arrays_in
from neutral_train.parity import training_run
from neutral_train.parity.entries import for_b
from neutral_train.parity.evidence import Evidence, Training, Values, Weights
from neutral_train.parity.forward import SameInputs
from neutral_train.parity.measure import allowed, error, least_scale
from neutral_train.parity.pairing import Pairing, limits_for
from neutral_train.parity.report import Divergence, Measurement, Report
from neutral_train.parity.settings import differing_settings
from neutral_train.parity.subject import Subject
from neutral_train.parity.units import STATISTICS, Unit
from neutral_train.utils.checks import listing
from neutral_train.weights.carrying import carry

LOSS = "(loss)"
_UNEXPLAINED = "The outputs agree, but not the gradient"


class TrainingStages:
    def __init__(
        self,
        evidence: Evidence,
        training: Training,
        subject: Subject,
        pairing: Pairing,
        report: Report,
    ) -> None:
        self._evidence, self._theirs, self._subject = evidence, training, subject
        self._pairing, self._report = pairing, report
        self._limits = limits_for(evidence, subject)
        self._start = for_b(pairing.mapped.map, evidence.randomised, subject.units)
        self._outcome = next(each for each in pairing.outcomes if each.theirs.mode == "train")

    def loss(self) -> Divergence | None:
        outcome, expected = self._outcome, self._theirs.loss
        # With the same values everywhere, no ReLU can fall on the other side of zero.
        guide = (
            None
            if outcome.num_faults
            else SameInputs(outcome.theirs, self._pairing.partners, self._limits)
        )
        self._subject.look.load(self._start)
        actual, self._gradients = training_run.gradients_of(
            self._subject, self._theirs.targets, guide
        )
        if self._theirs.loss_name == training_run.PROJECTION:  # It follows from the outputs.
            return None
        distance = error(np.array(expected), np.array(actual))
        self._report.measurements.append(
            Measurement("loss", "", LOSS, LOSS, distance, outcome.limit)
        )
        if distance <= outcome.limit:
            return None
        cause = f"The outputs agree, but the loss is {expected:.6g} in a, and {actual:.6g} in b."
        return Divergence(
            LOSS, LOSS, "loss", distance, f"{cause} {self._about_ratio(expected, actual)}".strip()
        )

    def _about_ratio(self, first: float, second: float) -> str:
        ratio = max(first / second, second / first) if first * second > 0 else 0
        outputs = self._outcome.theirs.outputs[0]
        num_samples = len(np.atleast_1d(arrays_in(self._evidence.example)[0]))
        sums = {
            "the batch": num_samples,
            "all elements": outputs.size,
            "each sample's elements": outputs.size / num_samples,
        }
        reasons = [(2.0, "One is half of the other, as Gluon's L2Loss is of MSE.")]
        reasons += [
            (n, f"One sums over {what}, and the other averages.") for what, n in sums.items()
        ]
        return " Or: ".join(text for n, text in reasons if math.isclose(ratio, n, rel_tol=1e-4))

    def _side_by_side(
        self, theirs: Weights, ours: Weights
    ) -> Iterator[tuple[Unit, Unit, str, Values, Values]]:
        weight_map = self._pairing.mapped.map
        for a, b in self._pairing.pairs:
            for role, entry in a.entries.items():
                first = carry({entry.name: role}, theirs, {}).get(role)
                second = carry({weight_map.get(entry.name, ""): role}, ours, {}).get(role)
                if first is None or second is None:
                    continue
                if first.size != second.size:  # GroupNorm: a group's is its channels' sum.
                    groups = min(first.size, second.size)
                    first, second = (each.reshape(groups, -1).sum(1) for each in (first, second))
                yield a, b, role, first, second.reshape(first.shape)

    def known_fault(self, found: Divergence) -> str | None:
        """Return the framework's own fault that explains a wrong gradient, if it may."""
        if not found.cause.startswith(_UNEXPLAINED):
            return None
        for steps, path in (
            (self._outcome.theirs.steps, found.a),
            (self._outcome.guided.steps, found.b),
        ):
            start = next((n for n, step in enumerate(steps) if step.path == path), 0)
            for step in steps[start:]:
                if fault := step.settings.get("faulty_gradient"):  # In a recording from 0.1.0.
                    return (
                        f"The gradients differ from {found.a!r} back, and {fault} ({step.path!r}). "
                        "So these gradients and the updates are not proven."
                    )
        return None

    def gradients(self) -> Divergence | None:
        theirs, last = self._theirs, None
        scale = least_scale(theirs.gradients)
        for a, b, role, first, second in self._side_by_side(theirs.gradients, self._gradients):
            limit = allowed(
                self._limits.gradient, theirs.gradient_floors.get(a.entries[role].name, 0)
            )
            distance = error(first, second, scale)
            self._report.measurements.append(
                Measurement("gradients", "", a.path, b.path, distance, limit)
            )
            if distance > limit:  # The last layer is the first that backward reaches.
                last = Divergence(
                    a.path,
                    b.path,
                    "gradients",
                    distance,
                    _about_gradient(a, b, role, first, second),
                )
        return last

    def updates(self) -> Divergence | None:
        theirs, subject = self._theirs, self._subject
        training_run.freeze_group_norms(subject)
        subject.look.inspector.freeze(self._pairing.mapped.to_freeze)
        subject.look.load(self._start)
        losses, changes = training_run.updates_of(
            subject, theirs.targets, theirs.rate, len(theirs.losses)
        )
        found, biased = [], []
        moved = {n: c for n, c in theirs.changes.items() if not n.endswith(STATISTICS)}
        scale = least_scale(moved)
        for a, b, role, first, second in self._side_by_side(theirs.changes, changes):
            name = a.entries[role].name
            limit = allowed(self._limits.change, theirs.change_floors.get(name, 0))
            distance = error(first, second, scale)
            if (
                distance > 1e-9
                and role == "running_var"
                and self._is_only_the_bias(a, b, first, second, limit)
            ):
                biased.append(a.path)
                continue
            self._report.measurements.append(
                Measurement("updates", "", a.path, b.path, distance, limit)
            )
            if distance > limit:
                found.append(
                    Divergence(
                        a.path, b.path, "updates", distance, _about_update(role, first, second)
                    )
                )
        if biased:
            self._report.known.append(
                f"The running variance of {listing(biased, 3)} differs by up to n/(n - 1), for n "
                "values a channel: MXNet's BatchNorm keeps the biased variance, and PyTorch's the "
                "unbiased. It affects evaluation after further training only."
            )
        distance = error(np.array(theirs.losses), np.array(losses))
        limit = allowed(self._limits.change, theirs.loss_floor)
        self._report.measurements.append(Measurement("updates", "", LOSS, LOSS, distance, limit))
        if distance > limit:
            cause = "The gradients agree at first, but the losses drift apart over the updates."
            found.append(Divergence(LOSS, LOSS, "updates", distance, cause))
        # One wrong rate moves every other weight a little, too.
        return max(found, key=lambda each: (each.a != LOSS, each.error), default=None)

    def _is_only_the_bias(
        self, a: Unit, b: Unit, first: Values, second: Values, limit: float
    ) -> bool:
        if a.settings.get("biased_variance") == b.settings.get("biased_variance"):
            return False
        sizes = [
            s.input.size
            for s in self._outcome.theirs.steps
            if s.path == a.path and s.input is not None
        ]
        count = min(sizes, default=0) / first.size
        variance = self._evidence.randomised[a.entries["running_var"].name] + np.maximum(
            first, second
        )
        return bool(
            count > 1
            and (
                np.abs(first - second) <= variance / (count - 1) + limit * np.abs(first).max()
            ).all()
        )


def _about_gradient(a: Unit, b: Unit, role: str, first: Values, second: Values) -> str:
    if not (first.any() and second.any()):
        return (
            f"The {role} gets no gradient in {'b' if first.any() else 'a'}. Look for a detach or a "
            "stopped gradient after this layer."
        )
    ratio = np.vdot(first, second) / np.vdot(first, first)
    if abs(ratio - 1) > 1e-3 and error(first * ratio, second) < 1e-4:
        return (
            f"The gradient of the {role} is {ratio:.4g} times as large in b. Something after this "
            "layer scales it."
        )
    return differing_settings(a, b, ("padding_idx",)) or (
        f"{_UNEXPLAINED} of the {role}. Look after this layer for a "
        "detach, a backward of your own, or a maximum with ties: MXNet gives each tie the whole "
        "gradient."
    )


def _about_update(role: str, first: Values, second: Values) -> str:
    if role in STATISTICS:
        return f"The {role} moves differently. Check the momentum, and whether one side is frozen."
    ratio = float(np.linalg.norm(second)) / max(float(np.linalg.norm(first)), 1e-300)
    return (
        f"The gradients agree, but the {role} moves {ratio:.3g} times as far in b. Check lr_mult "
        "and wd_mult."
    )
