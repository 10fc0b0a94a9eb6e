"""The stages that need no values: structure, settings and the weights themselves."""

import math
from collections.abc import Iterator

import numpy as np

from neutral_train.parity.evidence import Pass, Step, Weights
from neutral_train.parity.measure import are_alike, error
from neutral_train.parity.pairing import Pairing, Search
from neutral_train.parity.report import Divergence
from neutral_train.parity.settings import differing_settings
from neutral_train.utils.checks import listing
from neutral_train.weights.carrying import whole_name

# These differ whatever surrounds the layer. A padding, say, may be made up for outside it.
_DECISIVE = ("epsilon", "momentum", "dropout", "function", "padding_idx", "max_norm")


def structure(found: Search) -> Iterator[Divergence]:
    lone_a, lone_b = found.lone_a, found.lone_b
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
    for a, b, fault, _ in found.best.mapped.faults:
        yield Divergence(a.path, b.path, "structure", math.inf, fault)


def settings(pairing: Pairing) -> Iterator[Divergence]:
    meetings = [meeting for outcome in pairing.outcomes for meeting in outcome.meetings]
    for a, b in pairing.pairs:
        if cause := differing_settings(a, b, _DECISIVE):
            distance = max((m.output_error for m in meetings if m.a.path == a.path), default=0.0)
            yield Divergence(a.path, b.path, "settings", distance, cause)
    for outcome in pairing.outcomes:
        if outcome.outputs_agree and (found := _other_dropout(outcome.theirs, outcome.guided)):
            yield found
            return


def _other_dropout(theirs: Pass, ours: Pass) -> Divergence | None:
    rates = [sorted(round(rate, 6) for rate in side.dropout) for side in (theirs, ours)]
    lone_a, lone_b = (
        [step for step in side.steps if step.kind == "dropout" and step.settings["rate"]]
        for side in (theirs, ours)
    )
    are_all_layers = len(lone_a) == len(lone_b) == len(rates[0])
    for a in list(lone_a):
        twins = (
            n for n, b in enumerate(lone_b) if not differing_settings(a, b) and _drop_alike(a, b)
        )
        if (number := next(twins, None)) is not None:
            lone_a = [step for step in lone_a if step is not a]
            del lone_b[number]
    if rates[0] != rates[1]:
        cause = f"The dropout rates are {rates[0] or 'none'} in a, and {rates[1] or 'none'} in b."
    elif lone_a and are_all_layers:
        cause = differing_settings(lone_a[0], lone_b[0]) or "The dropout is in another place."
    else:
        return None
    paths = [side[0].path if side else None for side in (lone_a, lone_b)]
    return Divergence(paths[0], paths[1], "settings", 0.0, cause, theirs.mode)


def _drop_alike(a: Step, b: Step) -> bool:
    """Before or after a ReLU is the same."""
    first, second = (None if step.input is None else np.maximum(step.input, 0) for step in (a, b))
    return are_alike(first, second, 1e-3)


def harmless_settings(pairing: Pairing) -> Iterator[str]:
    """Settings that make no difference on this example may make one on another."""
    outcome = pairing.outcomes[0]
    for a in (step for step in outcome.theirs.steps if step.kind == "pool"):
        for b in (step for step in outcome.guided.steps if step.kind == "pool"):
            cause = differing_settings(a, b, ("ceil_mode",))
            if cause and are_alike(a.output, b.output, outcome.limit):
                yield f"At {a.path!r}: {cause} That does not show at this size."


def weights(
    pairing: Pairing, expected: Weights, own: Weights, limit: float
) -> Iterator[Divergence]:
    for a, b in pairing.pairs:
        ignored = "weight" if b.settings.get("ignores_scale") else None
        names = [whole_name(entry.name) for role, entry in b.entries.items() if role != ignored]
        errors = {name: error(expected[name], own.get(name)) for name in names if name in expected}
        if (distance := max(errors.values(), default=0.0)) > limit:
            cause = (
                f"b's {max(errors, key=errors.__getitem__)} holds other values than a's. Call "
                "nt.parity.transfer, or pass weights='copy' to compare only the code."
            )
            yield Divergence(a.path, b.path, "weights", distance, cause)


def seem_transferred(theirs: Weights, ours: Weights) -> bool:
    """Whether half of the first model's drawn arrays are, more or less, somewhere in the second."""
    drawn = [w.ravel() for w in theirs.values() if w.size > 3 and w.dtype.kind == "f" and np.ptp(w)]
    flat = [each.ravel() for each in ours.values()]
    num_shared = sum(
        any(w.size == each.size and np.isclose(w, each, 0.1, 0).mean() > 0.7 for w in flat)
        for each in drawn
    )
    return bool(drawn) and 2 * num_shared >= len(drawn)


def other_constants(pairing: Pairing, expected: Weights, own: Weights) -> Iterator[str]:
    held = (e for _, b in pairing.pairs if b.is_optional for e in b.entries.values())
    names = [e.name for e in held if e.name in expected and not e.is_parameter]
    if differing := [name for name in names if error(expected[name], own.get(name)) > 1e-6]:
        yield (
            f"b's constants {listing(differing)} differ from a's, which stood in for them. Unless "
            "they are transferred, b gives other results."
        )
