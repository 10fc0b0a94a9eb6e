"""Runs the second model beside the first one's trace, feeding paired layers the same input."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from neutral_train.parity.evidence import Pass, Step, Values, Weights
from neutral_train.parity.measure import Limits, allowed, error, laid_out_like, worst_error
from neutral_train.parity.subject import Subject

_CHANNELS_FIRST = ("conv", "conv_transpose", "batch_norm", "group_norm", "instance_norm")


@dataclass
class Meeting:
    """A call of a paired layer, on both sides."""

    a: Step
    b: Step
    limit: float
    input_limit: float
    input_error: float
    output_error: float = 0.0

    @property
    def input_differs(self) -> bool:
        return self.input_error > self.input_limit

    @property
    def output_differs(self) -> bool:
        return self.output_error > self.limit


class SameInputs:
    def __init__(self, theirs: Pass, partners: dict[str, str], limits: Limits) -> None:
        """`partners` maps the second model's layers to the first's."""
        self._partners, self._limits = partners, limits
        self._steps: dict[str, list[Step]] = defaultdict(list)
        for step in theirs.steps:
            self._steps[step.path].append(step)
        self._num_calls: Counter[str] = Counter()
        self.meetings: list[Meeting] = []

    def before(self, step: Step) -> Values | None:
        if step.path not in self._partners:
            return None
        calls, number = self._steps[self._partners[step.path]], self._num_calls[step.path]
        self._num_calls[step.path] += 1
        if number >= len(calls):
            return None
        theirs = calls[number]
        wanted = laid_out_like(theirs.input, step.input, step.kind not in _CHANNELS_FIRST)
        limits = (allowed(each, theirs.floor) for each in self._limits[:2])
        self.meetings.append(
            Meeting(theirs, step, next(limits), next(limits), error(wanted, step.input))
        )
        return wanted

    def after(self, step: Step) -> Values | None:
        if not self.meetings or (meeting := self.meetings[-1]).b is not step:
            return None
        wanted = laid_out_like(meeting.a.output, step.output, step.kind not in _CHANNELS_FIRST)
        meeting.output_error = error(wanted, step.output)
        return wanted


@dataclass
class Outcome:
    theirs: Pass
    guided: Pass
    limit: float
    meetings: list[Meeting] = field(default_factory=list)
    output_error: float = float("inf")  # Of the whole model, left to itself.
    failure: Exception | None = None

    @property
    def outputs_agree(self) -> bool:
        return self.output_error <= self.limit

    @property
    def forgives_inputs(self) -> bool:
        """Twins may scale or pad in different places. Then one difference undoes another."""
        is_exact = self.output_error <= allowed(1e-13, self.theirs.floor)
        return self.outputs_agree and (is_exact or self.num_faults > 1)

    @property
    def num_faults(self) -> int:
        at_end = worst_error(self.theirs.outputs, self.guided.outputs) > self.limit
        return at_end + sum(each.input_differs + each.output_differs for each in self.meetings)


def run_beside(
    subject: Subject, theirs: Pass, weights: Weights, partners: dict[str, str], limits: Limits
) -> Outcome:
    guide = SameInputs(theirs, partners, limits)
    limit = allowed(limits.output, theirs.floor)
    outcome = Outcome(
        theirs, Pass(theirs.mode, theirs.is_randomised, scale=theirs.scale), limit, guide.meetings
    )
    try:
        subject.look.load(weights)
        subject.trace(outcome.guided, guide)
    except Exception as error:  # What it got as far as tells why.
        outcome.failure = error
    try:
        subject.look.load(weights)
        outcome.output_error = worst_error(
            theirs.outputs, subject.outputs(theirs.mode, scale=theirs.scale)
        )
    except Exception as error:
        outcome.failure = error
    return outcome
