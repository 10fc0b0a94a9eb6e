"""The stages of a comparison. It ends with the first that differs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from neutral_train.backend.contracts import Shape
from neutral_train.engine.objective import LossFunction
from neutral_train.errors import UsageError
from neutral_train.parity import static_stages as static
from neutral_train.parity.causes import first_divergence
from neutral_train.parity.compiled import compiled_divergence
from neutral_train.parity.forward import ForwardResult, ModelPair
from neutral_train.parity.layers import WeightedLayer
from neutral_train.parity.pairing import find_pairing
from neutral_train.parity.recording import MODES, is_recording, reference_for
from neutral_train.parity.reference import Reference, TrainingRecord, Weights
from neutral_train.parity.report import OUTPUT, Divergence, Measurement, Report
from neutral_train.parity.runner import ModelRunner
from neutral_train.parity.training_run import OWN_LOSS, PROJECTION
from neutral_train.parity.training_stages import TrainingStages
from neutral_train.parity.weight_mapping import weights_for_b
from neutral_train.utils.checks import check_choice, listing
from neutral_train.utils.text import cause_line
from neutral_train.weights.weight_map import WeightMap, WeightMapLike, as_weight_map


def compare(
    a: Any,
    b: Any,
    example: Any = None,
    *,
    loss_fn: LossFunction | Sequence[LossFunction] = None,
    targets: Any = None,
    steps: int = 5,
    weight_map: WeightMapLike = None,
    weights: str = "auto",
    modes: Sequence[str] = MODES,
) -> Report:
    """Find the first place where two models that should compute the same differ.

    It compares their structure, settings, weights, activations, loss, gradients and a few updates.
    Both run on copies of their weights, in float64 if they can, with dropout off. Neither changes.

    Args:
        a: The reference: a model of either framework, or the path of a recording from `record`.
        b: The model under test, of either framework.
        example: The input: an array, or a tuple of several. A recording holds its own.
        loss_fn: The name of a loss, a function `f(output, *targets)`, or a pair with one for each
            model. With None, a recording's named loss is used, or else the gradients are those of
            a random weighting of the outputs.
        targets: The loss's further arguments: an array or a tuple.
        steps: How many SGD updates to compare. A recording keeps its own number.
        weight_map: A `WeightMap`, its file or a dict, for what does not pair by itself.
        weights: "own" checks that b holds a's weights. "copy" compares with a's in their place.
            "auto" is "own" if b seems to have been given a's.
        modes: Leave "eval" or "train" out where the models are not meant to agree in it.

    Returns:
        The report, which is true if nothing differs.

    Example:
        a = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        b = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        report = nt.parity.compare(a, b, np.random.randn(3, 4))
        assert report.first_divergence.b == "1"
    """
    check_choice("weights", weights, ("auto", "own", "copy"))
    given = as_weight_map(weight_map)
    losses: Any = loss_fn
    is_pair = isinstance(losses, (tuple, list)) and len(losses) == 2
    loss_a, loss_b = losses if is_pair else (losses, losses)
    if is_recording(b):
        raise UsageError("Only the first of the two can be a recording. Swap them.")
    reference = reference_for(a, example, loss_a, targets, steps, modes)
    runner = ModelRunner.for_twin(reference, b, _loss_for_b(reference, loss_b))
    own = runner.probe.weights()
    checks_weights = weights == "own" or (
        weights == "auto" and static.seem_transferred(reference.weights, own)
    )

    def work() -> Report:
        return _Comparison(ModelPair(reference, runner), given).run(own, checks_weights)

    return runner.run_prepared(work)


def _loss_for_b(reference: Reference, given: LossFunction) -> LossFunction:
    if reference.training is None and given is not None:
        raise UsageError(
            "A loss is compared in train mode, and the first model has no pass in it. Leave "
            f"loss_fn out, or add 'train' to modes. {' '.join(reference.notes)}".strip()
        )
    recorded = None if reference.training is None else reference.training.loss_name
    if recorded == PROJECTION and given is not None:
        raise UsageError(
            "The recording was made without a loss. Leave loss_fn out, or record again."
        )
    if recorded == OWN_LOSS and given is None:
        raise UsageError("The recording was made with a loss function. Pass its twin as loss_fn.")
    return recorded if given is None and recorded != PROJECTION else given


class _Comparison:
    def __init__(self, models: ModelPair, given: WeightMap) -> None:
        self._models, self._reference, self._runner = models, models.reference, models.runner
        self._search = find_pairing(models, given)
        self._pairing = self._search.best
        self._weight_map = self._pairing.mapped.weight_map
        self._report = Report(models.reference.title, models.runner.title)

    def run(self, own: Weights, checks_weights: bool) -> Report:
        report, pairing, training = self._report, self._pairing, self._reference.training
        self._add_notes()
        self._stage("structure", static.structure(self._search))
        if not report.ok:
            return report
        # These come together, so that the plot has the errors even where a setting gives it away.
        self._stage("settings", static.settings(pairing))
        report.notes += static.harmless_settings(pairing)
        expected = weights_for_b(self._weight_map, self._reference.weights, self._runner.layers)
        if checks_weights:
            tolerance = 1e-3 if self._runner.native_float_type == "float16" else 1e-6
            self._stage("weights", static.weights(pairing, expected, own, tolerance))
        elif own or expected:
            report.notes.append(
                "b has weights of its own. It was compared with a's in their place."
            )
            report.notes += static.differing_constants(pairing, expected, own)
        self._stage("forward", [self._forward(expected) or self._missing_draws()])
        is_compiled = self._reference.is_compiled or self._runner.probe.inspector.compiled_paths()
        if report.ok and is_compiled:
            self._stage("compiled", [self._reference.compiled_divergence or self._compiled_b()])
        if report.ok and training is not None:
            self._train(training)
        return report

    def _stage(self, name: str, found: Iterable[Divergence | None]) -> None:
        report, divergences = self._report, [each for each in found if each is not None]
        said = {(each.a, each.b, each.cause) for each in report.divergences}
        report.divergences += [d for d in divergences if (d.a, d.b, d.cause) not in said]
        report.passed += [] if divergences else [name]

    def _add_notes(self) -> None:
        reference, report, pairing = self._reference, self._report, self._pairing
        report.notes += [f"The layers are paired by {pairing.method}.", *self._weight_map.notes]
        report.notes += dict.fromkeys([*reference.notes, *filter(None, [self._search.ambiguity])])
        rates = [each.pass_a.dropout + each.pass_b.dropout for each in pairing.results]
        if any(rates) or any(layer.settings.get("dropout") for layer in reference.layers):
            report.notes.append(
                "Dropout was switched off in both, and only its rates and places compared."
            )
        for side, float_type in (("a", reference.float_type), ("b", self._runner.float_type)):
            if float_type != "float64" and self._runner.failure is None:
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

    def _forward(self, own_weights: Weights) -> Divergence | None:
        """`own_weights` are a's real weights, under b's names."""
        models, partners = self._models, self._pairing.partners
        random_weights = models.random_weights_for_b(self._weight_map)
        results = list(self._pairing.results)  # First, as fresh weights may hide an earlier fault.
        for pass_a in self._reference.passes:
            if not pass_a.is_randomised or pass_a.scale != 1:
                weights = random_weights if pass_a.is_randomised else own_weights
                results.append(models.compare_forward(pass_a, weights, partners))
        self._report.measurements += [each for result in results for each in _measurements(result)]
        paired = set(partners.values()), set(partners)
        for result in results:
            if found := first_divergence(result, self._reference.example, paired):
                caveat = " This shows on large inputs only." * (result.pass_a.scale != 1)
                return replace(found, cause=found.cause + caveat)
        return None

    def _missing_draws(self) -> Divergence | None:
        """Two frameworks never draw the same numbers, but a twin must at least draw."""
        weights = self._models.random_weights_for_b(self._weight_map)
        for mode in self._reference.modes_with_draws:
            try:
                if self._runner.draws(mode, weights):
                    continue
                cause = "a draws random numbers in this mode, beside dropout, and b draws none."
            except Exception as error:
                cause = f"b fails on the example: {cause_line(error)}"
            return Divergence(OUTPUT, OUTPUT, "forward", math.inf, cause, mode)
        return None

    def _compiled_b(self) -> Divergence | None:
        weights = self._models.random_weights_for_b(self._weight_map)
        return compiled_divergence(self._runner, weights, self._reference.random_passes, "b")

    def _train(self, training: TrainingRecord) -> None:
        report = self._report
        stages = TrainingStages(self._models, training, self._pairing, report)
        found = stages.loss()
        if training.loss_name != PROJECTION:
            self._stage("loss", [found])
        if not report.ok:
            return
        found = stages.gradients()
        if found is not None and (known := stages.known_framework_bug(found)):
            report.known.append(known)
            return
        self._stage("gradients", [found])
        if report.ok and training.losses:
            self._stage("updates", [stages.updates()])


def _shapes(layer: WeightedLayer) -> list[Shape]:
    return [entry.shape for entry in layer.entries.values()]


def _measurements(result: ForwardResult) -> Iterator[Measurement]:
    pass_a = result.pass_a
    what = "random weights" if pass_a.is_randomised else "own weights"
    series = f"{pass_a.mode}, {what if pass_a.scale == 1 else 'large inputs'}"
    for each in result.call_pairs:
        options = [(each.output_error, each.tolerance)]
        if not (result.tolerates_input_errors and each.input_differs):
            options.append((each.input_error, each.input_tolerance))
        worst = max(options, key=lambda option: option[0] / option[1])
        if math.isfinite(worst[0]) or not result.outputs_agree:
            yield Measurement("forward", series, each.a.path, each.b.path, *worst)
    yield Measurement("forward", series, OUTPUT, OUTPUT, result.output_error, result.tolerance)
