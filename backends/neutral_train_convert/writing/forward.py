"""Writes a `forward` method: joins the two modes, sets decoding apart, and rolls up loops."""

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from neutral_train_convert.program import PLACEHOLDER, new_placeholder, renamed
from neutral_train_convert.writing.formatting import (
    INDENT,
    definition,
    lines_of,
    statement,
    text_of,
)
from neutral_train_convert.writing.lines import Line, expression_of, nested, variable_names
from neutral_train_convert.writing.modules import Body, Step, on_a_near_device

DECODE = "decode"
_SHORTEST_DECODING = 5  # Steps.
_SHORTEST_LOOP = 4
_LIST = re.compile(r"\[(_value\d+(?:, _value\d+)+)\]")


@dataclass
class Surroundings:
    attributes: Mapping[str, str]  # How the module reaches what a placeholder stands for.
    learnt: Collection[str]  # The placeholders of the members that have layers with weights.
    reserved: Collection[str]  # Names that no variable may hide.


def forward_method(bodies: Sequence[Body], around: Surroundings) -> list[str]:
    """`bodies` holds one, or training's and evaluation's. Return `decode` too, if there is one."""
    parameters = max((body.parameters for body in bodies), key=len)
    # What only one mode takes, such as labels, may be left out in the other.
    required = min(map(_count_of_required, bodies))
    whole = replace(bodies[0], parameters=parameters)
    if len(bodies) == 1:
        return _method("forward", whole, [_with_return(whole)], required, around)
    shared, training, evaluation = _joined(*bodies)
    whole.names, whole.hints = evaluation.names | whole.names, evaluation.hints | whole.hints
    last, decoder = _split_off_decoding(evaluation, around)
    sections = [shared, _with_return(training), _with_return(last)]
    kinds = {_kind(each.returned) for each in bodies}
    lines = _method("forward", whole, sections, required, around, " | ".join(sorted(kinds)))
    if decoder:
        decoder.names, decoder.hints = whole.names, whole.hints
        count = len(decoder.parameters)
        lines += ["", *_method(DECODE, decoder, [_with_return(decoder)], count, around)]
    return lines


def _with_return(body: Body) -> list[Step]:
    return [*body.steps, Step((), body.returned)]


def _kind(returned: str) -> str:
    return "tuple" if returned.startswith("(") else "torch.Tensor"


def _count_of_required(body: Body) -> int:
    used = {name for step in _with_return(body) for name in step.mentions()}
    return max(
        (n for n, name in enumerate(body.parameters, 1) if name in used or n == 1), default=0
    )


def _joined(training: Body, evaluation: Body) -> tuple[list[Step], Body, Body]:
    """Return the steps that both modes take, and what is left of each."""
    waiting: dict[tuple[str, int], deque[Step]] = defaultdict(deque)
    for step in training.steps:
        waiting[step.expression, len(step.results)].append(step)
    # A layer's calls keep their order, since they may update its statistics.
    latest: dict[str, Step] = {}
    before: dict[Step, list[Step]] = {}
    for step in training.steps:
        layers = [name for name in step.mentions() if name.startswith("_layer")]
        before[step] = [latest[name] for name in layers if name in latest]
        latest.update(dict.fromkeys(layers, step))
    names, shared, own = dict[str, str](), set[Step](), []
    for step in evaluation.steps:
        text = renamed(step.expression, names)
        equals = waiting[text, len(step.results)]
        if equals and shared.issuperset(before[equals[0]]):
            results = equals[0].results
            shared.add(equals.popleft())
        else:
            results = tuple(new_placeholder("value") for _ in step.results)
            own.append(Step(results, text))
        names.update(zip(step.results, results, strict=True))
    labels = (
        {names.get(k, k): v for k, v in d.items()} for d in (evaluation.names, evaluation.hints)
    )
    return (
        [step for step in training.steps if step in shared],
        replace(training, steps=[step for step in training.steps if step not in shared]),
        Body([], own, renamed(evaluation.returned, names), *labels),
    )


def _split_off_decoding(body: Body, around: Surroundings) -> tuple[Body, Body | None]:
    """Decoding is all that evaluation does after its last layers."""
    feeding: set[str] = set()
    kept, moved = [], []
    for step in reversed(body.steps):
        if feeding.isdisjoint(step.results) and not any(
            n in around.learnt for n in step.mentions()
        ):
            moved.append(step)
        else:
            kept.append(step)
            feeding.update(step.mentions())
    if len(moved) < _SHORTEST_DECODING:
        return body, None
    *steps, last = on_a_near_device([*moved[::-1], Step((), body.returned)], around.attributes)
    made = {name for step in steps for name in step.results}
    mentioned = dict.fromkeys(name for step in (*steps, last) for name in step.mentions())
    taken = [name for name in mentioned if name not in made and name not in around.attributes]
    call = f"self.{DECODE}({', '.join(taken)})"
    return Body([], kept[::-1], call), Body(taken, steps, last.expression)


def _rolled(steps: Sequence[Step], uses: Mapping[str, int]) -> list[Step]:
    """Write a list whose items take the slices 0:1, 1:2 and so on as a comprehension."""
    private = {
        step.results[0]: step
        for step in steps
        if len(step.results) == 1 and uses[step.results[0]] == 1
        if re.fullmatch(r"_value\d+\[[^\]]*\]|torch\.cat\(.*\)", step.expression)
    }

    def spelt_out(name: str, taken: list[Step], depth: int = 2) -> str:
        if name not in private or not depth:
            return name
        taken.append(step := private[name])
        parts = {each: spelt_out(each, taken, depth - 1) for each in step.mentions()}
        return renamed(re.sub(r"(?<=, ):1(?=[\],])", "0:1", step.expression), parts)

    gone: set[Step] = set()
    done = []
    for step in steps:
        listed, taken = _LIST.search(step.expression), list[Step]()
        if listed and len(names := listed[1].split(", ")) >= _SHORTEST_LOOP:
            items = [spelt_out(name, taken) for name in names]
            around = items[2].split(" 2:3")
            if len(around) > 1 and all(
                f" {n}:{n + 1}".join(around) == e for n, e in enumerate(items)
            ):
                loop = f"[{' n:n + 1'.join(around)} for n in range({len(items)})]"
                done.append(Step((whole := new_placeholder("value"),), loop))
                done.append(replace(step, expression=step.expression.replace(listed[0], whole, 1)))
                gone.update(taken)
                for each in step.results:
                    private.pop(each, None)
                continue
        done.append(step)
    return [step for step in done if step not in gone]


def _method(
    name: str,
    body: Body,
    sections: Sequence[Sequence[Step]],
    required: int,
    around: Surroundings,
    returns: str = "",
) -> list[str]:
    """Of three sections, the second is training's."""
    uses = Counter(PLACEHOLDER.findall(" ".join(s.expression for each in sections for s in each)))
    lines = [
        Line(step.results, expression_of(renamed(step.expression, around.attributes)), number)
        for number, steps in enumerate(sections)
        for step in _rolled(steps, uses)
    ]
    lines = nested(lines, body)
    names = variable_names(lines, body, around.reserved)
    text = definition(name, _parameters(body, names, required), returns or _kind(body.returned))
    for section, group in itertools.groupby(lines, lambda each: each.section):
        text += [f"{2 * INDENT}if self.training:"] * (section == 1)
        for each in group:
            target, depth = ", ".join(names[r] for r in each.results), 2 + (section == 1)
            expression = expression_of(renamed(text_of(each.expression), names))
            text += (
                statement(target, expression, depth)
                if target
                else lines_of("return ", expression, depth)
            )
    return text


def _parameters(body: Body, names: Mapping[str, str], required: int) -> Iterable[str]:
    for n, each in enumerate(body.parameters):
        yield f"{names[each]}: torch.Tensor" + " | None = None" * (n >= required)
