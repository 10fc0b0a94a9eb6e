"""One spelling for the names of weights: PyTorch's."""

import re

BATCH_COUNTER = "num_batches_tracked"  # Only PyTorch has one, and it is no weight.

_ROLES = {
    "gamma": "weight",
    "beta": "bias",
    "alpha": "weight",  # Of a PReLU.
    "moving_mean": "running_mean",
    "moving_var": "running_var",
}
_RECURRENT = re.compile(r"(?:([lr])(\d+)_)?([ih])2h_(weight|bias)")


def role_of(key: str) -> str:
    """Respell the last part of a name.

    >>> role_of("gamma"), role_of("r1_i2h_weight"), role_of("h2h_bias")
    ('weight', 'weight_ih_l1_reverse', 'bias_hh')
    """
    if match := _RECURRENT.fullmatch(key):
        direction, layer, source, kind = match.groups()
        return (
            f"{kind}_{source}h" + (f"_l{layer}" if layer else "") + "_reverse" * (direction == "r")
        )
    return _ROLES.get(key, key)


def common_name(name: str) -> str:
    path, dot, last = name.rpartition(".")
    return path + dot + role_of(last)
