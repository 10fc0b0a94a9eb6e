"""Copies one model's weights into its twin."""

import logging
from collections.abc import Sequence
from typing import Any

from neutral_train.backend.registry import wrap_model
from neutral_train.errors import PairingError
from neutral_train.parity.forward import ModelPair
from neutral_train.parity.layers import layers_by_entry
from neutral_train.parity.pairing import SearchResult, find_pairing
from neutral_train.parity.recording import MODES, is_recording, reference_for
from neutral_train.parity.runner import ModelRunner
from neutral_train.parity.weight_mapping import weights_for_b
from neutral_train.utils.checks import listing
from neutral_train.weights.weight_map import WeightMap, WeightMapLike, as_weight_map

_log = logging.getLogger("neutral_train")

_FIX = "Nothing was copied. Pass weight_map={'layer in a': 'layer in b'} to settle it."


def transfer(
    a: Any,
    b: Any,
    example: Any = None,
    *,
    weight_map: WeightMapLike = None,
    modes: Sequence[str] = MODES,
) -> WeightMap:
    """Copy one model's weights into a port of it, whatever its layers are called.

    Layers are paired by name, by order or by the data that flows into them. A pairing is proven by
    running both models on the same random weights. If none is proven, but names and shapes leave
    only one, it is used with a warning.

    Args:
        a: The source: a model of either framework, or the path of a recording from `record`.
        b: The model that gets the weights, of either framework.
        example: The input: an array, or a tuple of several. A recording holds its own.
        weight_map: Settles any part of the pairing: a `WeightMap`, its file, or a dict from names
            of weights or layers in `a` to those in `b`.
        modes: Leave "eval" or "train" out where the models are not meant to agree in it.

    Returns:
        The pairing that was used.

    Raises:
        PairingError: Layers are left over, do not fit, or could be paired only by a guess. Nothing
            is copied.

    Example:
        a = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
        b = nn.Sequential(nn.Linear(4, 8), nn.Identity(), nn.Linear(8, 2))
        weight_map = nt.parity.transfer(a, b, np.random.randn(3, 4))
        assert weight_map["1.weight"] == "2.weight"
    """
    given = as_weight_map(weight_map)
    reference = reference_for(a, example, None, None, None, modes)
    runner = ModelRunner.for_twin(reference, b)
    found = runner.run_prepared(lambda: find_pairing(ModelPair(reference, runner), given))
    _check_pairing(found)
    pairing, result = found.best, found.best.mapped.weight_map
    weights = weights_for_b(result, reference.weights, runner.layers)
    result.notes += [
        f"At {first.path!r}: {text}" for first, _, text, _ in pairing.mapped.mismatches
    ]
    placed = {*result, *result.ignored}
    constants = layers_by_entry([layer for layer in reference.layers if layer.is_optional])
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
    runner.probe.load(weights)
    if not is_recording(a):  # Its deferred weights were drawn on a copy, and must now be these.
        source = wrap_model(a)
        deferred = source.deferred_names()
        source.load_state({n: w for n, w in reference.weights.items() if n in deferred})
    return result


def _check_pairing(found: SearchResult) -> None:
    if found.unpaired_a or found.unpaired_b:
        sides = [
            listing([str(layer) for layer in layers], 8) or "nothing"
            for layers in (found.unpaired_a, found.unpaired_b)
        ]
        raise PairingError(
            f"The models cannot be paired. Left over in a: {sides[0]}. The candidates left in b: "
            f"{sides[1]}. Nothing was copied. Mend the twin, or in a weight map list a's under "
            "`ignored`, and give b's weights a value under `filled`."
        )
    if found.ambiguity:
        raise PairingError(f"The pairing is ambiguous. {found.ambiguity} {_FIX}")
    if mismatches := [
        f"{a} and {b}: {text}" for a, b, text, is_fatal in found.best.mapped.mismatches if is_fatal
    ]:
        raise PairingError(
            f"The weights do not fit. {' '.join(mismatches[:5])} Nothing was copied."
        )
    if found.guessed:
        pairs = {first.path: second.path for first, second in found.guessed}
        raise PairingError(
            "No pairing gives the same outputs, so layers of equal shape could be paired only by a "
            "guess. Nothing was copied. nt.parity.compare tells where the models differ. If the "
            f"closest pairing is right, pass weight_map={pairs}."
        )
