"""Finds the first place where a forward pass differs, and its likely cause."""

import math
from collections.abc import Iterator
from typing import Any

from neutral_train.debug.model_probe import arrays_in
from neutral_train.parity import guesses
from neutral_train.parity.evidence import Step, Values
from neutral_train.parity.forward import Meeting, Outcome
from neutral_train.parity.measure import are_alike, error
from neutral_train.parity.report import OUTPUT, Divergence
from neutral_train.parity.settings import differing_settings
from neutral_train.utils.text import cause_line, shapes_text

Paired = tuple[set[str], set[str]]  # The layers of each model that have a partner.


def first_divergence(outcome: Outcome, example: Any, paired: Paired) -> Divergence | None:
    mode = outcome.theirs.mode
    for meeting in outcome.meetings:
        a, b = meeting.a, meeting.b
        only_padded = math.isinf(meeting.input_error) and not meeting.output_differs
        if meeting.input_differs and not (outcome.forgives_inputs or only_padded):
            between = _Between(outcome, example, paired, meeting)
            return between.explain(a.input, b.input, meeting.input_error)
        is_standard = "other" not in (a.kind, b.kind)
        is_sure = is_standard and math.isfinite(meeting.input_error + meeting.output_error)
        if meeting.output_differs and (is_sure or not outcome.outputs_agree):
            cause = _within(meeting, mode)
            return Divergence(a.path, b.path, "forward", meeting.output_error, cause, mode)
    return None if outcome.outputs_agree else _at_the_end(outcome, example, paired)


def _at_the_end(outcome: Outcome, example: Any, paired: Paired) -> Divergence:
    ours, theirs, limit = outcome.guided.outputs, outcome.theirs.outputs, outcome.limit

    def found(cause: str, b: str = OUTPUT) -> Divergence:
        return Divergence(OUTPUT, b, "forward", outcome.output_error, cause, outcome.theirs.mode)

    if outcome.failure is not None:
        cause = f"b fails on the example: {cause_line(outcome.failure)}"
        return found(cause, next(reversed(outcome.guided.order), ""))
    number = next(
        (n for n, pair in enumerate(zip(theirs, ours, strict=False)) if error(*pair) > limit), None
    )
    if len(ours) != len(theirs) or (number is None and math.isinf(outcome.output_error)):
        shapes = [shapes_text(each.shape for each in side) for side in (theirs, ours)]
        return found(f"a returns {shapes[0]}, and b returns {shapes[1]}.")
    number = number or 0
    for other, values in enumerate(theirs):
        if other != number and are_alike(values, ours[number], limit):
            return found(f"The outputs are in another order: b's output {number} is a's {other}.")
    between = _Between(outcome, example, paired, None)
    return between.explain(theirs[number], ours[number], outcome.output_error)


def _within(meeting: Meeting, mode: str) -> str:
    a, b = meeting.a, meeting.b
    if cause := differing_settings(a, b):
        return cause
    if a.kind == "batch_norm":
        return (
            f"In {mode} mode one side uses its running statistics, and the other the batch's. "
            "Check use_global_stats, track_running_stats and freezing."
        )
    guess = guesses.relation(a.output, b.output, {}, meeting.limit)
    return (
        "The same input and weights give another output. "
        f"{guess or 'Compare their code and further arguments.'}"
    )


class _Between:
    """Looks at the layers without weights that come before a meeting, or before the end."""

    def __init__(self, outcome: Outcome, example: Any, paired: Paired, at: Meeting | None) -> None:
        self._mode, self._limit, self._at, self._paired = (
            outcome.theirs.mode,
            outcome.limit,
            at,
            paired,
        )
        self._sides = [
            steps[: next((n for n, step in enumerate(steps) if step is end), None)]
            for steps, end in (
                (outcome.theirs.steps, at and at.a),
                (outcome.guided.steps, at and at.b),
            )
        ]
        self._example = arrays_in(example)[0] * outcome.theirs.scale

    def explain(self, a: Values | None, b: Values | None, distance: float) -> Divergence:
        strays = [list(self._strays(n, (b, a)[n])) for n in (0, 1)]
        for first, second in ((x, y) for x in strays[0] for y in strays[1]):
            is_comparable = (
                first.kind == second.kind
                or "other" in (first.kind, second.kind)
                or {first.kind, second.kind} <= {"activation", "softmax"}
            )
            if is_comparable and are_alike(first.input, second.input, self._limit):
                cause = differing_settings(first, second) or self._by_numbers(
                    first.input, first.output, second.output
                )
                cause = cause or f"a's {first.type} and b's {second.type} differ on the same input."
                return Divergence(
                    first.path,
                    second.path,
                    "forward",
                    error(first.output, second.output),
                    cause,
                    self._mode,
                )
        here = (self._at.a.path, self._at.b.path) if self._at else (OUTPUT, OUTPUT)
        recent = [
            [s for s in strays[n] if any(s is step for step in self._since_last_pair(n))]
            for n in (0, 1)
        ]
        paths = [recent[n][0].path if recent[n] else here[n] for n in (0, 1)]
        if all(recent) and recent[0][0].kind == recent[1][0].kind:  # They were fed differently.
            a, b = recent[0][0].input, recent[1][0].input
        return Divergence(
            paths[0], paths[1], "forward", distance, self._cause(recent, a, b, paths[0]), self._mode
        )

    def _cause(
        self, recent: list[list[Step]], a: Values | None, b: Values | None, place: str
    ) -> str:
        for n, other_value in ((0, b), (1, a)):
            for step in recent[n]:
                if not recent[1 - n] and self._is_known(
                    1 - n, step.input, other_value, only_latest=True
                ):
                    what = f"{step.type} {step.path!r}" + (
                        " activation" * (step.kind == "activation" and step.type != "Activation")
                    )
                    return (
                        f"A layer is missing from {'ba'[n]}: {'ab'[n]}'s {what} has no counterpart."
                    )
        agreed = self._agreed()
        candidates = (
            self._by_numbers(source, a, b, only_operations=True)
            for source in reversed(list(agreed.values())[-3:])
        )
        guess = next(filter(None, candidates), None) or guesses.relation(a, b, agreed, self._limit)
        last = next(
            (step.path for step in reversed(self._sides[0]) if step.path in self._paired[0]), None
        )
        span = f"after {last!r}" if last is not None else "after the input"
        span += " and before the output" if place == OUTPUT else f" and before {place!r}"
        return f"An operation between layers differs, {span}. {guess or ''}".strip()

    def _by_numbers(
        self,
        source: Values | None,
        a: Values | None,
        b: Values | None,
        only_operations: bool = False,
    ) -> str | None:
        first, second = (guesses.operation(source, each, self._limit) for each in (a, b))
        if first and second and first != second:
            what = "resize" if "resize" in first else "activation"
            return f"The {what} differs: a applies {first}, and b {second}."
        return None if only_operations else guesses.relation(a, b, {}, self._limit)

    def _since_last_pair(self, side: int) -> list[Step]:
        steps = self._sides[side]
        last = max(
            (n for n, step in enumerate(steps) if step.path in self._paired[side]), default=-1
        )
        return steps[last + 1 :]

    def _is_known(
        self, side: int, values: Values | None, end: Values | None, only_latest: bool = False
    ) -> bool:
        """Whether `side` has these values too. `end` is what it has arrived at."""
        steps = self._since_last_pair(side) if only_latest else self._sides[side]
        seen = [
            end,
            *(step.input for step in steps),
            *(step.output for step in steps if not only_latest),
        ]
        return any(are_alike(values, each, self._limit) for each in seen)

    def _strays(self, side: int, others_end: Values | None) -> Iterator[Step]:
        """Yield the steps whose result the other side never has."""
        for step in self._sides[side]:
            is_idle = step.path in self._paired[side] or are_alike(step.input, step.output, 0)
            if not is_idle and not self._is_known(1 - side, step.output, others_end):
                yield step

    def _agreed(self) -> dict[str, Values]:
        agreed = {"the input": self._example}
        for step in self._sides[0][-40:]:
            for word, values in (("input", step.input), ("output", step.output)):
                if values is not None and self._is_known(1, values, None):
                    agreed[f"the {word} of {step.path!r}"] = values
        return agreed
