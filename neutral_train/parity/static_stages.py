"""The stages that need no values: structure, settings and the weights themselves."""

import math
from collections.abc import Iterator

import numpy as np

from neutral_train.parity.measure import are_close, error
from neutral_train.parity.pairing import Pairing, SearchResult
from neutral_train.parity.reference import ForwardPass, LayerCall, Weights
from neutral_train.parity.report import Divergence
from neutral_train.parity.settings import differing_settings
from neutral_train.utils.checks import listing
from neutral_train.weights.map_application import unsliced_name

# These differ whatever surrounds the layer. A padding, say, may be made up for outside it.
_DECISIVE = ("epsilon", "momentum", "dropout", "function", "padding_idx", "max_norm")
_NUM_SAMPLED = 16


def structure(found: SearchResult) -> Iterator[Divergence]:
    unpaired_a, unpaired_b = found.unpaired_a, found.unpaired_b
    if unpaired_a and unpaired_b:
        a, b = unpaired_a[0], unpaired_b[0]
        cause = f"The shapes differ: a has {a}, and b has {b}. {differing_settings(a, b) or ''}"
        yield Divergence(a.path, b.path, "structure", math.inf, cause.strip())
    elif unpaired_a or unpaired_b:
        for layer in unpaired_a:
            cause = f"A layer is missing from b: a's {layer} has no counterpart."
            yield Divergence(layer.path, None, "structure", math.inf, cause)
        for layer in unpaired_b:
            cause = f"A layer is missing from a: b's {layer} has no counterpart."
            yield Divergence(None, layer.path, "structure", math.inf, cause)
    for a, b, mismatch, _ in found.best.mapped.mismatches:
        yield Divergence(a.path, b.path, "structure", math.inf, mismatch)


def settings(pairing: Pairing) -> Iterator[Divergence]:
    call_pairs = [pair for result in pairing.results for pair in result.call_pairs]
    for a, b in pairing.pairs:
        if cause := differing_settings(a, b, _DECISIVE):
            errors = (pair.output_error for pair in call_pairs if pair.a.path == a.path)
            yield Divergence(a.path, b.path, "settings", max(errors, default=0.0), cause)
    for result in pairing.results:
        if result.outputs_agree and (found := _dropout_divergence(result.pass_a, result.pass_b)):
            yield found
            return


def _dropout_divergence(pass_a: ForwardPass, pass_b: ForwardPass) -> Divergence | None:
    rates = [sorted(round(rate, 6) for rate in side.dropout) for side in (pass_a, pass_b)]
    in_a, in_b = (
        [call for call in side.calls if call.kind == "dropout" and call.settings["rate"]]
        for side in (pass_a, pass_b)
    )
    are_all_layers = len(in_a) == len(in_b) == len(rates[0])
    every, in_a = in_a, []
    for a in every:
        twins = (
            n for n, b in enumerate(in_b) if not differing_settings(a, b) and _have_same_input(a, b)
        )
        if (number := next(twins, None)) is None:
            in_a.append(a)
        else:
            del in_b[number]
    if rates[0] != rates[1]:
        cause = f"The dropout rates are {rates[0] or 'none'} in a, and {rates[1] or 'none'} in b."
    elif in_a and are_all_layers:
        cause = differing_settings(in_a[0], in_b[0]) or "The dropout is in another place."
    else:
        return None
    paths = [side[0].path if side else None for side in (in_a, in_b)]
    return Divergence(paths[0], paths[1], "settings", 0.0, cause, pass_a.mode)


def _have_same_input(a: LayerCall, b: LayerCall) -> bool:
    """Before or after a ReLU is the same."""
    first, second = (None if call.input is None else np.maximum(call.input, 0) for call in (a, b))
    return are_close(first, second, 1e-3)


def harmless_settings(pairing: Pairing) -> Iterator[str]:
    """Settings that make no difference on this example may make one on another."""
    result = pairing.results[0]
    in_a, in_b = (
        [call for call in side.calls if call.kind == "pool" and "ceil_mode" in call.settings]
        for side in (result.pass_a, result.pass_b)
    )
    unlike = {on: [b for b in in_b if b.settings["ceil_mode"] != on] for on in (False, True)}
    for a in in_a:
        for b in unlike[a.settings["ceil_mode"]]:
            cause = differing_settings(a, b, ("ceil_mode",))
            if cause and are_close(a.output, b.output, result.tolerance):
                yield f"At {a.path!r}: {cause} That does not show at this size."


def weights(
    pairing: Pairing, expected: Weights, own: Weights, tolerance: float
) -> Iterator[Divergence]:
    for a, b in pairing.pairs:
        ignored = "weight" if b.settings.get("ignores_scale") else None
        names = [unsliced_name(entry.name) for role, entry in b.entries.items() if role != ignored]
        errors = {name: error(expected[name], own.get(name)) for name in names if name in expected}
        if (distance := max(errors.values(), default=0.0)) > tolerance:
            cause = (
                f"b's {max(errors, key=errors.__getitem__)} holds other values than a's. Call "
                "nt.parity.transfer, or pass weights='copy' to compare only the code."
            )
            yield Divergence(a.path, b.path, "weights", distance, cause)


def seem_transferred(of_a: Weights, of_b: Weights) -> bool:
    """Whether half of a's non-constant arrays are, more or less, somewhere in b."""
    varied = [w.ravel() for w in of_a.values() if w.size > 3 and w.dtype.kind == "f" and np.ptp(w)]
    chosen = np.random.RandomState(0).permutation(len(varied))[:_NUM_SAMPLED]
    varied = [varied[n] for n in chosen]  # Each is held against all of b's.
    flat = [each.ravel() for each in of_b.values()]
    num_shared = sum(
        any(w.size == each.size and np.isclose(w, each, 0.1, 0).mean() > 0.7 for w in flat)
        for each in varied
    )
    return bool(varied) and 2 * num_shared >= len(varied)


def differing_constants(pairing: Pairing, expected: Weights, own: Weights) -> Iterator[str]:
    held = (e for _, b in pairing.pairs if b.is_optional for e in b.entries.values())
    names = [e.name for e in held if e.name in expected and not e.is_parameter]
    if differing := [name for name in names if error(expected[name], own.get(name)) > 1e-6]:
        yield (
            f"b's constants {listing(differing)} differ from a's, which stood in for them. Unless "
            "they are transferred, b gives other results."
        )
