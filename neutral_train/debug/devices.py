"""Finds what is on the wrong device."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from neutral_train.debug.model_probe import ModelProbe
from neutral_train.errors import UsageError
from neutral_train.utils.checks import listing
from neutral_train.utils.nested import leaves_with_paths

_DEVICE_WORDS = re.compile(r"device|context|\bctx\b|meta tensor|should be the same", re.I)


def check_devices(model: Any, batch: Any = None) -> None:
    """Check that all of a model, and a batch, are on one device.

    Args:
        model: A model of either framework.
        batch: Tensors in any containers or objects. NumPy arrays are passed over.

    Raises:
        UsageError: Something is on another device than most of the model. The message names it.
    """
    if mismatch := device_mismatch(ModelProbe(model), batch):
        raise UsageError(mismatch)


def is_about_devices(error: Exception) -> bool:
    return _DEVICE_WORDS.search(str(error)) is not None


def device_mismatch(probe: ModelProbe, batch: Any, loss_fn: Any = None) -> str | None:
    devices = probe.inspector.devices()
    counts = Counter(devices.values())
    usual = max(counts, key=counts.__getitem__, default=probe.model.device)
    if others := [name for name, device in devices.items() if device != usual]:
        return (
            f"The model's {listing(others)} is on {devices[others[0]]}, but the rest of it is on "
            f"{usual}. Move the whole model, or pass device= to the Trainer. An array that a layer "
            "holds moves only if it is registered as a parameter, a buffer or a constant."
        )
    for path, array in _arrays(probe, batch, "batch"):
        if (device := probe.arrays.device_of(array)) != usual:
            return (
                f"{path} is on {device}, but the model is on {usual}. Move it with nt.to_device. "
                "The Trainer moves what is in dicts, lists, tuples and dataclasses, and any "
                "object that has a to(device) method."
            )
    if probe.backend.is_model(loss_fn):
        for name, device in ModelProbe(loss_fn).inspector.devices().items():
            if device != usual:
                return f"The loss's {name} is on {device}, but the model is on {usual}. Move it."
    return None


def _arrays(probe: ModelProbe, node: Any, path: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Look into objects of any class too: those are what placement passes over."""
    for leaf_path, leaf in leaves_with_paths(node, path):
        if probe.arrays.is_array(leaf):
            yield leaf_path, leaf
        elif depth and not isinstance(leaf, type):
            for name, value in getattr(leaf, "__dict__", {}).items():
                yield from _arrays(probe, value, f"{leaf_path}.{name}", depth - 1)
