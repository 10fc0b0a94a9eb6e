"""Normalises the different names that one weight may be saved under."""

import re
from collections import defaultdict
from collections.abc import Mapping

from neutral_train.backend.weight_names import BATCH_COUNTER, common_name

# What DataParallel, torch.compile, activation checkpointing and FSDP put around a module.
_WRAPPERS = ("module.", "_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_ANY_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, _WRAPPERS))})")
# weight_norm and spectral_norm have two implementations, which keep the same arrays.
_OLD_ENDINGS = {"original0": "g", "original1": "v", "original": "orig", "0._u": "u", "0._v": "v"}
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.(original[01]?|0\._[uv])$")


def without_wrappers(name: str) -> str:
    """Drop the wrappers around the whole model."""
    while name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name


def canonical_name(name: str) -> str:
    """The spelling that all of a weight's names have in common.

    >>> canonical_name("module.0._orig_mod.gamma")
    '0.weight'
    >>> canonical_name("fc.parametrizations.weight.original0")
    'fc.weight_g'
    """
    name = _ANY_WRAPPER.sub("", name)
    return common_name(_PARAMETRIZED.sub(lambda m: f"{m[1]}_{_OLD_ENDINGS[m[2]]}", name))


def group_by_layer(spellings: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Group names by the layer, and then by the role, that their dotted spellings give."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name, spelling in spellings.items():
        layer, _, role = spelling.rpartition(".")
        if role != BATCH_COUNTER:
            layers[layer][role] = name
    return dict(layers)
