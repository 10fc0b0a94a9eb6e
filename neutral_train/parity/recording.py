"""A model's weights and traces in a file, which stands in for it once its framework is gone."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from neutral_train.debug.model_probe import numpy_leaves, tree_to_numpy
from neutral_train.engine.objective import LossFunction
from neutral_train.errors import UsageError
from neutral_train.parity.capture import capture_reference
from neutral_train.parity.layers import StateEntry, WeightedLayer
from neutral_train.parity.measure import worst_error
from neutral_train.parity.reference import ForwardPass, LayerCall, Reference, TrainingRecord
from neutral_train.parity.report import Divergence
from neutral_train.parity.runner import ModelRunner, checked_example
from neutral_train.storage import container
from neutral_train.utils.checks import check_choice, check_int
from neutral_train.utils.files import StrPath

MODES = ("eval", "train")
_FORMAT = container.Format(
    "neutral_train.recording",
    1,
    "a recording",
    "nt.parity.record writes one; that of `convert` serves its own test only.",
)
# The file's keys are fixed. They are the names of the dataclasses' fields, except for these.
_KEYS = {
    "layers": "units",
    "owner": "layer",
    "calls": "steps",
    "noise_floor": "floor",
    "lr": "rate",
    "random_weights": "randomised",
    "compiled_divergence": "when_compiled",
}
_FIELD_TYPES: dict[str, type] = {
    "layers": WeightedLayer,
    "passes": ForwardPass,
    "calls": LayerCall,
    "training": TrainingRecord,
    "compiled_divergence": Divergence,
}


def record(
    model: Any,
    example: Any,
    path: StrPath,
    *,
    loss_fn: LossFunction = None,
    targets: Any = None,
    steps: int = 5,
    modes: Sequence[str] = MODES,
) -> Path:
    """Save a model's weights, activations and gradients, to compare without its framework.

    The file can be passed as `a` to `compare` and `transfer`. It holds every layer's activations,
    so keep the example small. The model does not change.

    Args:
        model: A model of either framework.
        example: The input: an array, or a tuple of several.
        path: The safetensors file to write.
        loss_fn: The name of a loss, or a function `f(output, *targets)`. With None, the gradients
            are those of a random weighting of the outputs.
        targets: The loss's further arguments: an array or a tuple.
        steps: How many SGD updates to record.
        modes: Which of "eval" and "train" to record.

    Returns:
        The file's path.

    Example:
        path = nt.parity.record(nn.Linear(4, 2), np.random.randn(3, 4), "linear.safetensors")
        assert nt.parity.compare(path, nn.Linear(4, 2)).ok
    """
    if is_recording(model):
        raise UsageError("record needs a model first, then the example, then the path.")
    reference = reference_for(model, example, loss_fn, targets, steps, modes)
    container.write(_FORMAT, Path(path), container.plain(_to_stored(reference)))
    return Path(path)


def is_recording(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike))


def reference_for(
    source: Any, example: Any, loss_fn: Any, targets: Any, steps: int | None, modes: Sequence[str]
) -> Reference:
    """Read a recording, or run a live model. With `steps` None, get only what pairing needs."""
    given = [modes] if isinstance(modes, str) else modes
    wanted = [check_choice("modes", mode, MODES) for mode in given]
    if not (modes := tuple(mode for mode in MODES if mode in wanted)):
        raise UsageError("modes must hold 'eval', 'train' or both.")
    steps = None if steps is None else check_int("steps", steps)
    listed = list(targets) if isinstance(targets, tuple) else [] if targets is None else [targets]
    if is_recording(source):
        return _read(Path(source), None if steps is None else example, listed, modes)
    if targets is not None and loss_fn is None:
        raise UsageError("targets are for a loss: pass loss_fn too.")
    runner = ModelRunner(source, checked_example(example), modes, loss_fn)
    return capture_reference(runner, tree_to_numpy(listed), steps)


def _read(path: Path, example: Any, targets: list[Any], modes: tuple[str, ...]) -> Reference:
    reference: Reference = _from_stored(Reference, container.read(_FORMAT, path))
    reference.passes = [each for each in reference.passes if each.mode in modes]
    reference.modes_with_draws = [each for each in reference.modes_with_draws if each in modes]
    if "train" not in modes:
        reference.training = None
    if reference.compiled_divergence and reference.compiled_divergence.mode not in modes:
        reference.compiled_divergence = None
    if not reference.random_passes:
        raise UsageError(f"{path} holds no pass in {modes[0]} mode.")
    if (
        example is not None
        and worst_error(numpy_leaves(reference.example), numpy_leaves(example)) > 1e-6
    ):
        raise UsageError(
            f"{path} was recorded on another example. Leave the example out to use its own."
        )
    recorded = reference.training and numpy_leaves(reference.training.targets)
    if targets and recorded and worst_error(recorded, numpy_leaves(targets)) > 1e-6:
        raise UsageError(f"{path} was recorded with other targets. Leave them out to use its own.")
    return replace(reference, title=f"{reference.title} (recorded)")


def _to_stored(node: Any) -> Any:
    if isinstance(node, (Reference, *_FIELD_TYPES.values())):
        return {_KEYS.get(name, name): _to_stored(value) for name, value in vars(node).items()}
    return list(map(_to_stored, node)) if type(node) is list else node


def _from_stored(kind: type, stored: Any) -> Any:
    if isinstance(stored, list):
        return [_from_stored(kind, each) for each in stored]
    names = {key: name for name, key in _KEYS.items()}
    values = {names.get(key, key): value for key, value in stored.items()}
    for name, value in values.items():
        if name == "entries":
            values[name] = {role: StateEntry(**each) for role, each in value.items()}
        elif name in _FIELD_TYPES and value is not None:
            values[name] = _from_stored(_FIELD_TYPES[name], value)
    return kind(**values)
