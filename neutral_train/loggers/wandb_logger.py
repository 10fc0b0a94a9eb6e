"""Tracks a run in Weights & Biases."""

import inspect
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.errors import UsageError
from neutral_train.loggers.base import Logger, Status
from neutral_train.loggers.tags import Tags
from neutral_train.utils.checks import suggestion
from neutral_train.utils.imports import require

# W&B drops what comes for an earlier step than its own, so ours is an axis of its own.
_STEP = "step"
_OWN_KEYS = (_STEP, "_step", "_runtime", "_timestamp", "_wandb")
_EXIT_CODES = {"finished": 0, "stopped": 255, "failed": 1}  # W&B itself gives 255 for Ctrl-C.
# W&B has no call that flushes its file, and by default a kill loses its last 15 seconds.
_FLUSH_SETTING, _SECONDS_BETWEEN_FLUSHES = "x_transaction_log_flush_interval", 0.05


class WandbLogger(Logger):
    """Tracks the run in Weights & Biases. A resume continues the same tracked run.

    The charts' x axis is the key "step". If you have called `wandb.init` yourself, as in a sweep,
    and give no `id`, it logs to that run and leaves it open.

    Args:
        project: None is WANDB_PROJECT, or W&B's own choice.
        options: For `wandb.init`, such as `name`, `entity`, `tags`, `dir` and `mode="offline"`.
            With `id` it logs to that run, whatever the checkpoint says.

    Attributes:
        run: W&B's run, while the logger is open.
        run_id: The tracked run's, once there is one.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        known = inspect.signature(require("wandb", "wandb", "WandbLogger").init).parameters
        for name in options.keys() - known.keys():
            raise UsageError(f"wandb.init has no argument {name!r}.{suggestion(name, known)}")
        self._options = {"project": project, **options}
        self.run: Any = None
        self.run_id: str | None = None
        self._keys = Tags("W&B", str, _OWN_KEYS)
        self._status: Status = "finished"

    def open(self, work_dir: Path | None, resumes: bool) -> None:
        """Start a tracked run, or continue the one that the run `resumes`. `work_dir` is unused."""
        import wandb

        if not resumes:
            self.load_state_dict({"run_id": None, "keys": {}})
        given_id = self._options.get("id")
        self._is_borrowed = wandb.run is not None and not given_id
        if self._is_borrowed:
            self.run = wandb.run
        else:
            # With "create_new" it is no global, so Trainers in several threads stay apart.
            options: dict[str, Any] = {"resume": "allow", "reinit": "create_new", **self._options}
            options["id"] = given_id or self.run_id
            settings = options.get("settings") or {}
            if not isinstance(settings, Mapping):
                settings = {name: getattr(settings, name) for name in settings.model_fields_set}
            options["settings"] = {_FLUSH_SETTING: _SECONDS_BETWEEN_FLUSHES, **settings}
            self.run = wandb.init(**options)
        self.run_id = self.run.id
        self.run.define_metric(_STEP)
        self.run.define_metric("*", step_metric=_STEP)

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        """Put `settings` into the run's config, but for the keys that you have set there."""
        with self._opened() as run:
            # A sweep's own `optimizer` or `seed` must not be replaced.
            users = run.config.keys() if self._is_borrowed else self._options.get("config") or ()
            own = {key: value for key, value in settings.items() if key not in users}
            run.config.update(own, allow_val_change=True)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Log `metrics` at `step`."""
        with self._opened() as run:
            run.log({self._keys[name]: value for name, value in metrics.items()} | {_STEP: step})

    def log_image(self, tag: str, pixels: NDArray[np.uint8], step: int) -> None:
        """Log `pixels` for `tag` at `step`."""
        import wandb
        from PIL import Image

        with self._opened() as run:  # W&B would stretch the range of an array.
            run.log({self._keys[tag]: wandb.Image(Image.fromarray(pixels)), _STEP: step})

    def flush(self) -> None:
        """Offline, give W&B time to write its file, which is the only copy."""
        if self.run is not None and self.run.offline:
            time.sleep(3 * _SECONDS_BETWEEN_FLUSHES)

    def close(self, status: Status) -> None:
        """Finish the tracked run, with the exit code 0, 255 or 1 for each `status`."""
        run, self.run, self._status = self.run, None, status
        if run is not None and not self._is_borrowed:
            run.finish(exit_code=_EXIT_CODES[status])

    def state_dict(self) -> dict[str, Any]:
        """Return which run it is, and what the metrics are called there."""
        return {"run_id": self.run_id, "keys": dict(self._keys)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self.run_id = state["run_id"]
        self._keys.replace(state["keys"].items())

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """A script may log a last score after `train` has returned."""
        if was_closed := self.run is None:
            self.open(None, resumes=True)
        try:
            yield self.run
        finally:
            if was_closed:
                self.close(self._status)
