"""Says in words how two layers' settings differ."""

import math

from neutral_train.parity.layers import WeightedLayer
from neutral_train.parity.reference import LayerCall

_NOT_SETTINGS = ("fixed", "ignores_scale", "biased_variance", "flatten", "faulty_gradient")
_WORDS = {
    "count_include_pad": "whether the average counts the padding (count_include_pad)",
    "function": "the function",
    "momentum": "momentum, as the new value's share (in Gluon, 1 - momentum),",
}


def differing_settings(
    a: WeightedLayer | LayerCall, b: WeightedLayer | LayerCall, only: tuple[str, ...] | None = None
) -> str | None:
    """Compare the settings that both have, or `only` those. None if they agree."""
    kinds = {a.kind, b.kind}
    # A convolution of size 1 is a dense layer.
    if len(kinds) > 1 and not kinds & {"other", "fused"} and kinds != {"conv", "dense"}:
        return f"a has {a.type} here, and b has {b.type}."
    found = []
    for name in (n for n in a.settings if n in b.settings and n not in _NOT_SETTINGS):
        first, second = a.settings[name], b.settings[name]
        are_numbers = isinstance(first, float) and isinstance(second, float)
        is_same = math.isclose(first, second, rel_tol=1e-6) if are_numbers else first == second
        if not is_same and (only is None or name in only):
            shown = (f"{each:g}" if isinstance(each, float) else each for each in (first, second))
            is_activation = (name, a.kind) == ("function", "activation")
            word = "the activation" if is_activation else _WORDS.get(name, name)
            found.append("{} is {} in a, and {} in b".format(word, *shown))
    return f"The settings differ: {'; '.join(found)}." if found else None
