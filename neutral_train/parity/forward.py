"""Runs b against a's recorded activations, so that each paired layer gets the same input."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from neutral_train.parity.measure import error, in_layout_of, worst_error
from neutral_train.parity.reference import ForwardPass, LayerCall, Reference, Values, Weights
from neutral_train.parity.runner import ModelRunner
from neutral_train.parity.tolerances import Tolerances, above_noise, tolerances_for
from neutral_train.parity.weight_mapping import weights_for_b
from neutral_train.weights.weight_map import WeightMap

_CHANNELS_FIRST = ("conv", "conv_transpose", "batch_norm", "group_norm", "instance_norm")


@dataclass
class CallPair:
    """A call of a paired layer, on both sides."""

    a: LayerCall
    b: LayerCall
    tolerance: float
    input_tolerance: float
    input_error: float
    output_error: float = 0.0

    @property
    def input_differs(self) -> bool:
        return self.input_error > self.input_tolerance

    @property
    def output_differs(self) -> bool:
        return self.output_error > self.tolerance


class ActivationPatcher:
    """Measures each paired layer's input and output in b, then replaces them with a's.

    So an error shows only where it arises. `partners` maps b's layer paths to a's.
    """

    def __init__(
        self, pass_a: ForwardPass, partners: dict[str, str], tolerances: Tolerances
    ) -> None:
        self._partners, self._tolerances = partners, tolerances
        self._calls: dict[str, list[LayerCall]] = defaultdict(list)
        for call in pass_a.calls:
            self._calls[call.path].append(call)
        self._num_calls: Counter[str] = Counter()
        self.call_pairs: list[CallPair] = []

    def before(self, call: LayerCall) -> Values | None:
        if call.path not in self._partners:
            return None
        calls, number = self._calls[self._partners[call.path]], self._num_calls[call.path]
        self._num_calls[call.path] += 1
        if number >= len(calls):
            return None
        a = calls[number]
        wanted = in_layout_of(a.input, call.input, call.kind not in _CHANNELS_FIRST)
        given = call.input
        if call.kind == "embedding":
            wanted, given = (_rows(each, call.settings["inputs"]) for each in (wanted, given))
        for_output, for_input = (above_noise(each, a.noise_floor) for each in self._tolerances[:2])
        self.call_pairs.append(CallPair(a, call, for_output, for_input, error(wanted, given)))
        return wanted

    def after(self, call: LayerCall) -> Values | None:
        if not self.call_pairs or (pair := self.call_pairs[-1]).b is not call:
            return None
        wanted = in_layout_of(pair.a.output, call.output, call.kind not in _CHANNELS_FIRST)
        pair.output_error = error(wanted, call.output)
        return wanted


def _rows(ids: Values | None, num_rows: int) -> Values | None:
    """MXNet's embedding rounds and clips its ids itself, where its twin does that beforehand."""
    return None if ids is None else ids.clip(0, num_rows - 1) // 1


@dataclass
class ForwardResult:
    """How b did on one of a's forward passes."""

    pass_a: ForwardPass
    pass_b: ForwardPass  # With a's activations patched in.
    tolerance: float
    call_pairs: list[CallPair] = field(default_factory=list)
    output_error: float = float("inf")  # Of the whole model, without patching.
    failure: Exception | None = None

    @property
    def outputs_agree(self) -> bool:
        return self.output_error <= self.tolerance

    @property
    def tolerates_input_errors(self) -> bool:
        """Twins may scale or pad in different places. Then one difference undoes another."""
        is_exact = self.output_error <= above_noise(1e-13, self.pass_a.noise_floor)
        return self.outputs_agree and (is_exact or self.num_differences > 1)

    @property
    def num_differences(self) -> int:
        at_end = worst_error(self.pass_a.outputs, self.pass_b.outputs) > self.tolerance
        return at_end + sum(each.input_differs + each.output_differs for each in self.call_pairs)


class ModelPair:
    """The reference and the live model b. Build it inside `ModelRunner.run_prepared`."""

    def __init__(self, reference: Reference, runner: ModelRunner) -> None:
        self.reference, self.runner = reference, runner
        self.tolerances = tolerances_for(reference, runner.float_type)

    def random_weights_for_b(self, weight_map: WeightMap) -> Weights:
        return weights_for_b(weight_map, self.reference.random_weights, self.runner.layers)

    def compare_forward(
        self, pass_a: ForwardPass, weights: Weights, partners: dict[str, str]
    ) -> ForwardResult:
        """Run b on `weights` twice: with a's activations patched in, and without."""
        runner, patcher = self.runner, ActivationPatcher(pass_a, partners, self.tolerances)
        tolerance = above_noise(self.tolerances.output, pass_a.noise_floor)
        result = ForwardResult(pass_a, pass_a.empty_copy(), tolerance, patcher.call_pairs)
        try:
            runner.probe.load(weights)
            runner.trace(result.pass_b, patcher)
        except Exception as error:  # What it got as far as tells why.
            result.failure = error
        try:
            runner.probe.load(weights)
            outputs = runner.outputs(pass_a.mode, scale=pass_a.scale)
            result.output_error = worst_error(pass_a.outputs, outputs)
        except Exception as error:
            result.failure = error
        return result
