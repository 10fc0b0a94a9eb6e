"""Copies one model's weights into its twin."""

import logging
from collections.abc import Sequence
from typing import Any

from neutral_train.backend.registry import wrap_model
from neutral_train.errors import PairingError
from neutral_train.parity.entries import for_b
from neutral_train.parity.pairing import Search, search
from neutral_train.parity.recording import MODES, evidence_of, is_recording
from neutral_train.parity.subject import Subject
from neutral_train.utils.checks import listing
from neutral_train.weights.weight_map import WeightMap, as_weight_map

_log = logging.getLogger("neutral_train")

_FIX = "Nothing was copied. Pass weight_map={'layer in a': 'layer in b'} to settle it."


def transfer(
    a: Any, b: Any, example: Any = None, *, weight_map: Any = None, modes: Sequence[str] = MODES
) -> WeightMap:
    """Pair the weights of `a`, a model or a recording, with those of `b`, and copy them into `b`.

    The pairing is proven by running both on `example` with the same random weights. `weight_map`
    settles any part of it: a `WeightMap`, its file, or a dict of parameters' or layers' names.
    """
    given = as_weight_map(weight_map)
    evidence = evidence_of(a, example, None, None, None, modes)
    subject = Subject.twin_of(evidence, b)
    found = subject.examine(lambda: search(evidence, subject, given))
    _refuse_if_unsound(found)
    pairing, result = found.best, found.best.mapped.map
    weights = for_b(result, evidence.weights, subject.units)
    result.notes += [f"At {first.path!r}: {fault}" for first, _, fault, _ in pairing.mapped.faults]
    placed = {*result, *result.ignored}
    constants = [e.name for u in evidence.units if u.is_optional for e in u.entries.values()]
    if left := [name for name in constants if name not in placed]:
        result.ignored += left
        result.notes.append(f"b has no place for the constants {listing(left)}.")
    if not pairing.is_proven:
        result.notes.append(
            "The pairing is not proven: with the same weights, b gives other outputs than a. "
            "nt.parity.compare tells where."
        )
    for note in result.notes:
        _log.warning("%s", note)
    result.notes.insert(0, f"Paired by {pairing.method}{', and proven' * pairing.is_proven}.")
    subject.look.load(weights)
    if not is_recording(a):  # Its deferred weights were drawn on a copy, and must now be these.
        source = wrap_model(a)
        deferred = source.deferred_names()
        source.load_state({n: w for n, w in evidence.weights.items() if n in deferred})
    return result


def _refuse_if_unsound(found: Search) -> None:
    if found.lone_a or found.lone_b:
        sides = [
            listing([str(unit) for unit in units], 8) or "nothing"
            for units in (found.lone_a, found.lone_b)
        ]
        raise PairingError(
            f"The models cannot be paired. Left over in a: {sides[0]}. The candidates left in b: "
            f"{sides[1]}. Nothing was copied. Mend the twin, or in a weight map list a's under "
            "`ignored`, and give b's weights a value under `filled`."
        )
    if found.doubt:
        raise PairingError(f"The pairing is ambiguous. {found.doubt} {_FIX}")
    if faults := [
        f"{a} and {b}: {fault}" for a, b, fault, blocks in found.best.mapped.faults if blocks
    ]:
        raise PairingError(f"The weights do not fit. {' '.join(faults[:5])} Nothing was copied.")
    if found.guessed:
        pairs = {first.path: second.path for first, second in found.guessed}
        raise PairingError(
            "No pairing gives the same outputs, so layers of equal shape could be paired only by a "
            "guess. Nothing was copied. nt.parity.compare tells where the models differ. If the "
            f"closest pairing is right, pass weight_map={pairs}."
        )
