"""Finds the first place where a forward pass differs, and its likely cause."""

import math
from collections.abc import Iterator
from itertools import product, takewhile
from typing import Any

from neutral_train.debug.model_probe import numpy_leaves
from neutral_train.parity.forward import CallPair, ForwardResult
from neutral_train.parity.guesses import guess_operations, guess_relation
from neutral_train.parity.measure import are_close, error
from neutral_train.parity.reference import LayerCall, Values
from neutral_train.parity.report import OUTPUT, Divergence
from neutral_train.parity.settings import differing_settings
from neutral_train.utils.text import cause_line, shapes_text

PairedPaths = tuple[set[str], set[str]]  # The layers of each model that have a partner.
_NONLINEARITIES = {"activation", "softmax"}


def first_divergence(result: ForwardResult, example: Any, paired: PairedPaths) -> Divergence | None:
    mode = result.pass_a.mode
    for pair in result.call_pairs:
        a, b = pair.a, pair.b
        only_padded = math.isinf(pair.input_error) and not pair.output_differs
        if pair.input_differs and not (result.tolerates_input_errors or only_padded):
            unpaired = _UnpairedCalls(result, example, paired, pair)
            return unpaired.explain(a.input, b.input, pair.input_error)
        is_standard = "other" not in (a.kind, b.kind)
        is_sure = is_standard and math.isfinite(pair.input_error + pair.output_error)
        if pair.output_differs and (is_sure or not result.outputs_agree):
            cause = _cause_within_layer(pair, mode)
            return Divergence(a.path, b.path, "forward", pair.output_error, cause, mode)
    return None if result.outputs_agree else _divergence_at_output(result, example, paired)


def _divergence_at_output(result: ForwardResult, example: Any, paired: PairedPaths) -> Divergence:
    expected, actual, tolerance = result.pass_a.outputs, result.pass_b.outputs, result.tolerance

    def found(cause: str, b: str = OUTPUT) -> Divergence:
        return Divergence(OUTPUT, b, "forward", result.output_error, cause, result.pass_a.mode)

    if result.failure is not None:
        cause = f"b fails on the example: {cause_line(result.failure)}"
        return found(cause, next(reversed(result.pass_b.order), ""))
    wrong = [n for n, each in enumerate(map(error, expected, actual)) if each > tolerance]
    if len(actual) != len(expected) or (not wrong and math.isinf(result.output_error)):
        shapes = [shapes_text(each.shape for each in side) for side in (expected, actual)]
        return found(f"a returns {shapes[0]}, and b returns {shapes[1]}.")
    number = min(wrong, default=0)
    for other, values in enumerate(expected):
        if other != number and are_close(values, actual[number], tolerance):
            return found(f"The outputs are in another order: b's output {number} is a's {other}.")
    unpaired = _UnpairedCalls(result, example, paired, None)
    return unpaired.explain(expected[number], actual[number], result.output_error)


def _cause_within_layer(pair: CallPair, mode: str) -> str:
    a, b = pair.a, pair.b
    if cause := differing_settings(a, b):
        return cause
    if a.kind == "batch_norm":
        return (
            f"In {mode} mode one side uses its running statistics, and the other the batch's. "
            "Check use_global_stats, track_running_stats and freezing."
        )
    guess = guess_relation(a.output, b.output, {}, pair.tolerance)
    return (
        "The same input and weights give another output. "
        f"{guess or 'Compare their code and further arguments.'}"
    )


class _UnpairedCalls:
    """Searches the weightless layers before the call `at`, or before the output, for a cause.

    A `side` is 0 for a and 1 for b.
    """

    def __init__(
        self, result: ForwardResult, example: Any, paired: PairedPaths, at: CallPair | None
    ) -> None:
        self._mode, self._tolerance = result.pass_a.mode, result.tolerance
        self._paired = paired
        self._end_paths = (at.a.path, at.b.path) if at else (OUTPUT, OUTPUT)
        self._calls = [
            list(takewhile(lambda call: not at or (call is not at.a and call is not at.b), calls))
            for calls in (result.pass_a.calls, result.pass_b.calls)
        ]
        self._example = numpy_leaves(example)[0] * result.pass_a.scale

    def explain(self, a: Values | None, b: Values | None, distance: float) -> Divergence:
        """`a` and `b` are the activations that differ."""
        unmatched = [list(self._unmatched_calls(0, b)), list(self._unmatched_calls(1, a))]
        for first, second in product(*unmatched):
            kinds = {first.kind, second.kind}
            is_comparable = len(kinds) == 1 or "other" in kinds or kinds == _NONLINEARITIES
            if is_comparable and are_close(first.input, second.input, self._tolerance):
                cause = (
                    differing_settings(first, second)
                    or guess_operations(first.input, first.output, second.output, self._tolerance)
                    or guess_relation(first.output, second.output, {}, self._tolerance)
                    or f"a's {first.type} and b's {second.type} differ on the same input."
                )
                distance = error(first.output, second.output)
                return Divergence(first.path, second.path, "forward", distance, cause, self._mode)
        recent = [
            [each for each in unmatched[n] if any(each is call for call in self._since_pair(n))]
            for n in (0, 1)
        ]
        path_a, path_b = (recent[n][0].path if recent[n] else self._end_paths[n] for n in (0, 1))
        if all(recent) and recent[0][0].kind == recent[1][0].kind:  # They were fed differently.
            a, b = recent[0][0].input, recent[1][0].input
        cause = self._missing_layer(recent, (a, b)) or self._differing_operation(a, b, path_a)
        return Divergence(path_a, path_b, "forward", distance, cause, self._mode)

    def _missing_layer(
        self, recent: list[list[LayerCall]], ends: tuple[Values | None, Values | None]
    ) -> str | None:
        for side, other in ((0, 1), (1, 0)):
            for call in () if recent[other] else recent[side]:
                if self._has_activation(other, call.input, ends[other], only_latest=True):
                    is_activation = call.kind == "activation" and call.type != "Activation"
                    what = f"{'ab'[side]}'s {call.type} {call.path!r}"
                    what += " activation" * is_activation
                    return f"A layer is missing from {'ab'[other]}: {what} has no counterpart."
        return None

    def _differing_operation(self, a: Values | None, b: Values | None, place: str) -> str:
        shared, tolerance = self._shared_activations(), self._tolerance
        sources = reversed(list(shared.values())[-3:])
        guesses = filter(None, (guess_operations(each, a, b, tolerance) for each in sources))
        guess = next(guesses, None) or guess_relation(a, b, shared, tolerance)
        paired = [call.path for call in self._calls[0] if call.path in self._paired[0]]
        span = f"after {paired[-1]!r}" if paired else "after the input"
        span += " and before the output" if place == OUTPUT else f" and before {place!r}"
        return f"An operation between layers differs, {span}. {guess or ''}".strip()

    def _since_pair(self, side: int) -> list[LayerCall]:
        """The calls after the last one of a paired layer."""
        calls, paired = self._calls[side], self._paired[side]
        last = max((n for n, call in enumerate(calls) if call.path in paired), default=-1)
        return calls[last + 1 :]

    def _has_activation(
        self, side: int, values: Values | None, end: Values | None, only_latest: bool = False
    ) -> bool:
        """Whether `side` has these values too. `end` is what it has arrived at."""
        calls = self._since_pair(side) if only_latest else self._calls[side]
        seen = [end, *(call.input for call in calls)]
        seen += [] if only_latest else [call.output for call in calls]
        return any(are_close(values, each, self._tolerance) for each in seen)

    def _unmatched_calls(self, side: int, others_end: Values | None) -> Iterator[LayerCall]:
        """Yield the calls whose result the other side never has."""
        for call in self._calls[side]:
            is_idle = call.path in self._paired[side] or are_close(call.input, call.output, 0)
            if not is_idle and not self._has_activation(1 - side, call.output, others_end):
                yield call

    def _shared_activations(self) -> dict[str, Values]:
        shared = {"the input": self._example}
        for call in self._calls[0][-40:]:
            for word, values in (("input", call.input), ("output", call.output)):
                if values is not None and self._has_activation(1, values, None):
                    shared[f"the {word} of {call.path!r}"] = values
        return shared
