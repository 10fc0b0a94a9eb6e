"""Adds the cause to the error of a failed step, by replaying it."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from neutral_train.debug.devices import device_mismatch, is_about_devices
from neutral_train.debug.model_probe import ModelProbe
from neutral_train.debug.nonfinite import StepReplay
from neutral_train.debug.saved_batch import save_batch
from neutral_train.debug.shape_errors import (
    describe_failed_call,
    is_about_shapes,
    shapes_and_dtypes,
)
from neutral_train.debug.trace import Trace
from neutral_train.engine.state import RunState
from neutral_train.engine.window import SeenBatch
from neutral_train.errors import NeutralTrainError, NonFiniteError
from neutral_train.utils.files import unused_path
from neutral_train.weights import export_weights

_log = logging.getLogger("neutral_train")


def explain(state: RunState, error: Exception, window: list[SeenBatch]) -> None:
    """The error keeps its type. A replay that fails must not hide it."""
    cause = None
    if state.model.is_sharded:  # A replay works on copies of the whole model.
        return
    try:
        cause = _cause(state, error, window)
    except Exception:
        _log.debug("The failed step could not be replayed.", exc_info=True)
    if isinstance(error, NonFiniteError) and state.strategy.world_size > 1:
        causes = state.strategy.all_gather(cause, "the search for the cause")
        cause = next((f"On rank {n}: {each}" for n, each in enumerate(causes) if each), None)
    if cause is None and isinstance(error, NonFiniteError):
        cause = (
            "A replay of the step shows no cause. A hook, or a sum of large gradients, may be it."
        )
    if cause is not None and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0].rstrip()}\n{cause}",)


def _cause(state: RunState, error: Exception, window: list[SeenBatch]) -> str | None:
    is_nonfinite = isinstance(error, NonFiniteError)
    is_foreign = not isinstance(error, NeutralTrainError)
    if not (is_nonfinite or (is_foreign and (is_about_devices(error) or is_about_shapes(error)))):
        return None
    probe, objective = ModelProbe(state.model.native), state.objective
    replay = StepReplay(
        probe, objective.loss_fn, objective.unpack, objective.precision, objective.step_fn
    )
    if is_nonfinite:
        return _nonfinite(state, replay, window)
    if state.strategy.world_size > 1 and any(
        "Sync" in probe.type_of(path) for path in probe.layers
    ):
        return None  # The replay would wait for ranks that have not failed.
    return cause_of_failure(replay, error, *window[-1][1:])


def cause_of_failure(
    replay: StepReplay, error: Exception, batch: Any, random_state: Any
) -> str | None:
    if is_about_devices(error) and (
        mismatch := device_mismatch(replay.probe, batch, replay.loss_fn)
    ):
        return mismatch
    trace = Trace(shapes_and_dtypes)
    with suppress(Exception):
        replay.run(batch, random_state, trace.around, lambda losses: None)
    return describe_failed_call(replay.probe, trace.failed) if trace.failed else None


def _nonfinite(state: RunState, replay: StepReplay, window: list[SeenBatch]) -> str | None:
    # Every batch on every rank, so that layers which talk to other ranks stay in step.
    faults = [(replay.locate_nonfinite(batch, random), n, batch) for n, batch, random in window]
    fault, iteration, batch = next((each for each in faults if each[0]), faults[-1])
    if fault is None or state.work_dir is None:
        return fault
    rank = f"_rank{state.strategy.rank}" if state.strategy.world_size > 1 else ""
    folder = Path(state.work_dir, "nonfinite", f"iter_{iteration}{rank}")
    folder = unused_path(folder) if folder.exists() else folder
    try:
        save_batch(batch, folder / "batch.safetensors")
        export_weights(state.model.unwrapped, folder / "weights.safetensors")
    except (OSError, NeutralTrainError) as error:
        return f"{fault}\nThe batch could not be saved: {error}"
    return f"{fault}\nThe batch and the weights are in {folder}."
