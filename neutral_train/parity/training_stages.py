"""Compares the loss, the gradients and the updates."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from neutral_train.debug.model_probe import numpy_leaves
from neutral_train.parity import training_run
from neutral_train.parity.forward import ActivationPatcher, ModelPair
from neutral_train.parity.layers import STATISTICS, WeightedLayer
from neutral_train.parity.measure import error, min_scale
from neutral_train.parity.pairing import Pairing
from neutral_train.parity.reference import TrainingRecord, Values, Weights
from neutral_train.parity.report import Divergence, Measurement, Report
from neutral_train.parity.settings import differing_settings
from neutral_train.parity.tolerances import above_noise
from neutral_train.utils.checks import listing
from neutral_train.weights.map_application import apply_weight_map

LOSS = "(loss)"
_UNEXPLAINED = "The outputs agree, but not the gradient"


class TrainingStages:
    def __init__(
        self, models: ModelPair, training: TrainingRecord, pairing: Pairing, report: Report
    ) -> None:
        self._reference, self._runner = models.reference, models.runner
        self._expected, self._tolerances = training, models.tolerances
        self._pairing, self._report = pairing, report
        self._start = models.random_weights_for_b(pairing.mapped.weight_map)
        self._result = next(each for each in pairing.results if each.pass_a.mode == "train")
        self._input_sizes: dict[str, list[int]] = defaultdict(list)
        for call in self._result.pass_a.calls:
            self._input_sizes[call.path] += [] if call.input is None else [call.input.size]

    def _measure(self, stage: str, a: str, b: str, distance: float, tolerance: float) -> bool:
        """Add a measurement to the report, and return whether it exceeds the tolerance."""
        self._report.measurements.append(Measurement(stage, "", a, b, distance, tolerance))
        return distance > tolerance

    def loss(self) -> Divergence | None:
        """Call this first: it also computes b's gradients."""
        runner, result, expected = self._runner, self._result, self._expected.loss
        # With the same values everywhere, no ReLU can fall on the other side of zero.
        patcher = ActivationPatcher(result.pass_a, self._pairing.partners, self._tolerances)
        runner.probe.load(self._start)
        actual, self._gradients = training_run.loss_and_gradients(
            runner, self._expected.targets, None if result.num_differences else patcher
        )
        if self._expected.loss_name == training_run.PROJECTION:  # It follows from the outputs.
            return None
        distance = error(np.array(expected), np.array(actual))
        if not self._measure("loss", LOSS, LOSS, distance, result.tolerance):
            return None
        cause = f"The outputs agree, but the loss is {expected:.6g} in a, and {actual:.6g} in b."
        cause = f"{cause} {self._explain_loss_ratio(expected, actual)}".strip()
        return Divergence(LOSS, LOSS, "loss", distance, cause)

    def _explain_loss_ratio(self, first: float, second: float) -> str:
        ratio = max(first / second, second / first) if first * second > 0 else 0
        outputs = self._result.pass_a.outputs[0]
        num_samples = len(np.atleast_1d(numpy_leaves(self._reference.example)[0]))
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

    def _paired_arrays(
        self, expected: Weights, actual: Weights
    ) -> Iterator[tuple[WeightedLayer, WeightedLayer, str, Values, Values]]:
        weight_map = self._pairing.mapped.weight_map
        for a, b in self._pairing.pairs:
            for role, entry in a.entries.items():
                first = apply_weight_map({entry.name: role}, expected, {}).get(role)
                second = apply_weight_map({weight_map.get(entry.name, ""): role}, actual, {}).get(
                    role
                )
                if first is None or second is None:
                    continue
                if first.size != second.size:  # GroupNorm: a group's is its channels' sum.
                    groups = min(first.size, second.size)
                    first, second = (each.reshape(groups, -1).sum(1) for each in (first, second))
                yield a, b, role, first, second.reshape(first.shape)

    def known_framework_bug(self, found: Divergence) -> str | None:
        """Return the framework's own bug that explains a wrong gradient, if it may."""
        if not found.cause.startswith(_UNEXPLAINED):
            return None
        for calls, path in (
            (self._result.pass_a.calls, found.a),
            (self._result.pass_b.calls, found.b),
        ):
            start = next((n for n, call in enumerate(calls) if call.path == path), 0)
            for call in calls[start:]:
                if bug := call.settings.get("faulty_gradient"):  # In a recording from 0.1.0.
                    return (
                        f"The gradients differ from {found.a!r} back, and {bug} ({call.path!r}). "
                        "So these gradients and the updates are not proven."
                    )
        return None

    def gradients(self) -> Divergence | None:
        expected, last = self._expected, None
        scale = min_scale(expected.gradients)
        for a, b, role, first, second in self._paired_arrays(expected.gradients, self._gradients):
            noise_floor = expected.gradient_floors.get(a.entries[role].name, 0)
            tolerance = above_noise(self._tolerances.gradient, noise_floor)
            distance = error(first, second, scale)
            if self._measure("gradients", a.path, b.path, distance, tolerance):
                cause = _explain_gradient(a, b, role, first, second)
                last = Divergence(a.path, b.path, "gradients", distance, cause)
        return last  # The last layer is the first that backward reaches.

    def updates(self) -> Divergence | None:
        expected, runner = self._expected, self._runner
        training_run.freeze_group_norms(runner)
        runner.probe.inspector.freeze(self._pairing.mapped.to_freeze)
        runner.probe.load(self._start)
        losses, changes = training_run.run_updates(
            runner, expected.targets, expected.lr, len(expected.losses)
        )
        found, biased = [], []
        moved = {n: c for n, c in expected.changes.items() if not n.endswith(STATISTICS)}
        scale = min_scale(moved)
        for a, b, role, first, second in self._paired_arrays(expected.changes, changes):
            name = a.entries[role].name
            tolerance = above_noise(self._tolerances.update, expected.change_floors.get(name, 0))
            distance = error(first, second, scale)
            variance_differs = role == "running_var" and distance > 1e-9
            if variance_differs and self._is_bessel_correction(a, b, first, second, tolerance):
                biased.append(a.path)
            elif self._measure("updates", a.path, b.path, distance, tolerance):
                cause = _explain_update(role, first, second)
                found.append(Divergence(a.path, b.path, "updates", distance, cause))
        if biased:
            self._report.known.append(
                f"The running variance of {listing(biased, 3)} differs by up to n/(n - 1), for n "
                "values a channel: MXNet's BatchNorm keeps the biased variance, and PyTorch's the "
                "unbiased. It affects evaluation after further training only."
            )
        distance = error(np.array(expected.losses), np.array(losses))
        tolerance = above_noise(self._tolerances.update, expected.loss_floor)
        if self._measure("updates", LOSS, LOSS, distance, tolerance):
            cause = "The gradients agree at first, but the losses drift apart over the updates."
            found.append(Divergence(LOSS, LOSS, "updates", distance, cause))
        # One wrong rate moves every other weight a little, too.
        return max(found, key=lambda each: (each.a != LOSS, each.error), default=None)

    def _is_bessel_correction(
        self, a: WeightedLayer, b: WeightedLayer, first: Values, second: Values, tolerance: float
    ) -> bool:
        """Whether two running variances move apart only by the factor n/(n - 1)."""
        if a.settings.get("biased_variance") == b.settings.get("biased_variance"):
            return False
        count = min(self._input_sizes[a.path], default=0) / first.size
        if count <= 1:
            return False
        start = self._reference.random_weights[a.entries["running_var"].name]
        largest = np.abs(start) + np.maximum(np.abs(first), np.abs(second))
        bound = largest / (count - 1) + tolerance * np.abs(first).max()
        return bool((np.abs(first - second) <= bound).all())


def _explain_gradient(
    a: WeightedLayer, b: WeightedLayer, role: str, first: Values, second: Values
) -> str:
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


def _explain_update(role: str, first: Values, second: Values) -> str:
    if role in STATISTICS:
        return f"The {role} moves differently. Check the momentum, and whether one side is frozen."
    ratio = float(np.linalg.norm(second)) / max(float(np.linalg.norm(first)), 1e-300)
    return (
        f"The gradients agree, but the {role} moves {ratio:.3g} times as far in b. Check lr_mult "
        "and wd_mult."
    )
