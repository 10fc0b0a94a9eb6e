"""A model's weights and traces in a file, which stands in for it once its framework is gone."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from neutral_train.checkpoint import container
from neutral_train.debug.model_probe import arrays_in, on_host
from neutral_train.errors import UsageError
from neutral_train.parity.evidence import Evidence, Pass, Step, Training
from neutral_train.parity.measure import worst_error
from neutral_train.parity.observe import observe
from neutral_train.parity.report import Divergence
from neutral_train.parity.subject import Subject, checked_example
from neutral_train.parity.units import Entry, Unit
from neutral_train.utils.checks import check_choice, check_int
from neutral_train.utils.files import StrPath

MODES = ("eval", "train")
_FORMAT = container.Format(
    "neutral_train.recording",
    1,
    "a recording",
    "nt.parity.record writes one; that of `convert` serves its own test only.",
)


def record(
    model: Any,
    example: Any,
    path: StrPath,
    *,
    loss_fn: Any = None,
    targets: Any = None,
    steps: int = 5,
    modes: Sequence[str] = MODES,
) -> Path:
    """Write a file that stands in for `model` in `transfer` and `compare`, and return its path."""
    if is_recording(model):
        raise UsageError("record needs a model first, then the example, then the path.")
    evidence = evidence_of(model, example, loss_fn, targets, steps, modes)
    container.write(_FORMAT, Path(path), container.plain(evidence))
    return Path(path)


def is_recording(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike))


def evidence_of(
    source: Any, example: Any, loss_fn: Any, targets: Any, steps: int | None, modes: Sequence[str]
) -> Evidence:
    """With `steps` None, only what pairing needs."""
    wanted = [
        check_choice("modes", mode, MODES)
        for mode in ([modes] if isinstance(modes, str) else modes)
    ]
    if not (modes := tuple(mode for mode in MODES if mode in wanted)):
        raise UsageError("modes must hold 'eval', 'train' or both.")
    steps = None if steps is None else check_int("steps", steps)
    listed = list(targets) if isinstance(targets, tuple) else [] if targets is None else [targets]
    if is_recording(source):
        return _read(Path(source), None if steps is None else example, listed, modes)
    if targets is not None and loss_fn is None:
        raise UsageError("targets are for a loss: pass loss_fn too.")
    return observe(
        Subject(source, checked_example(example), modes, loss_fn), on_host(listed), steps
    )


def _read(path: Path, example: Any, targets: list[Any], modes: tuple[str, ...]) -> Evidence:
    state = container.read(_FORMAT, path)
    units = [
        Unit(**unit | {"entries": {role: Entry(**each) for role, each in unit["entries"].items()}})
        for unit in state["units"]
    ]
    passes = [
        Pass(**each | {"steps": [Step(**step) for step in each["steps"]]})
        for each in state["passes"]
    ]
    when_compiled = state["when_compiled"] and Divergence(**state["when_compiled"])
    evidence = Evidence(
        **state
        | {
            "units": units,
            "passes": [each for each in passes if each.mode in modes],
            "training": Training(**state["training"])
            if state["training"] and "train" in modes
            else None,
            "when_compiled": when_compiled
            if when_compiled and when_compiled.mode in modes
            else None,
        }
    )
    if not evidence.probes:
        raise UsageError(f"{path} holds no pass in {modes[0]} mode.")
    if example is not None and worst_error(arrays_in(evidence.example), arrays_in(example)) > 1e-6:
        raise UsageError(
            f"{path} was recorded on another example. Leave the example out to use its own."
        )
    recorded = evidence.training and arrays_in(evidence.training.targets)
    if targets and recorded and worst_error(recorded, arrays_in(targets)) > 1e-6:
        raise UsageError(f"{path} was recorded with other targets. Leave them out to use its own.")
    return replace(evidence, title=f"{evidence.title} (recorded)")
