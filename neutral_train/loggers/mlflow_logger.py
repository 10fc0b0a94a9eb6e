"""Tracks a run in MLflow."""

import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.loggers.base import Logger, Status
from neutral_train.loggers.tags import Tags
from neutral_train.utils.imports import require

_log = logging.getLogger("neutral_train")

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_KEY = 240  # Of MLflow's 250, the rest is for a number or a prefix.
_LONGEST_VALUE = 6000
_TIMES = ("iter_time", "data_time")


class MLflowLogger(Logger):
    """Tracks the run in MLflow. A resume continues the same tracked run.

    Inside `with mlflow.start_run():`, and given neither `tracking_uri` nor `run_id`, it logs to
    that run and leaves it open.

    Args:
        experiment_name: It is created if need be. None is MLFLOW_EXPERIMENT_NAME, else "Default".
        run_name: None lets MLflow choose.
        tracking_uri: Such as "sqlite:///mlflow.db" or a server's address. None is MLflow's own
            setting, such as MLFLOW_TRACKING_URI.
        tags: For a new run.
        run_id: An existing run to log to, whatever the checkpoint says.

    Attributes:
        client: The `MlflowClient`, once the logger has been opened.
        run_id: The tracked run's, once there is one.
    """

    def __init__(
        self,
        experiment_name: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, Any] | None = None,
        run_id: str | None = None,
    ) -> None:
        require("mlflow", "mlflow", "MLflowLogger")
        self._experiment_name, self._run_name, self._tags = experiment_name, run_name, tags
        self._tracking_uri = tracking_uri
        self.run_id = self._given_id = run_id
        self.client: Any = None
        self._keys = Tags("MLflow", _key)
        self._image_keys = Tags("MLflow", _image_key)
        self._stored: dict[str, set[tuple[int, str]] | None] = {}  # None until it is needed.

    def open(self, work_dir: Path | None, resumes: bool) -> None:
        """Start a tracked run, or continue the one that the run `resumes`. `work_dir` is unused."""
        import mlflow

        if not resumes:
            self.load_state_dict({"run_id": None, "keys": {}, "image_keys": {}})
        self.client = mlflow.MlflowClient(self._tracking_uri)
        active = None if self._tracking_uri or self._given_id else mlflow.active_run()
        self._is_borrowed = active is not None
        if self._given_id or active is not None:
            run = self.client.get_run(self._given_id or active.info.run_id)  # type: ignore[union-attr]
        else:
            run = self._earlier_run() or self._new_run()
        self.run_id, self._stored = run.info.run_id, dict.fromkeys(run.data.metrics)
        if run.info.status != "RUNNING":
            self.client.update_run(self.run_id, status="RUNNING")

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        """Log `settings` as parameters, with names such as "optimizer.lr".

        A parameter cannot change, so a resume's new value goes to the tag "latest.NAME".
        """
        from mlflow.entities import Param, RunTag

        known, keys = self._connected().get_run(self.run_id).data, Tags("MLflow", _key)
        params, tags = [], []
        for name, value in _flat(settings):
            key, text = keys[name], str(value)[:_LONGEST_VALUE]
            if key not in known.params:
                params.append(Param(key, text))
            elif text != known.tags.get(f"latest.{key}", known.params[key]):
                tags.append(RunTag(f"latest.{key}", text))
        self.client.log_batch(self.run_id, params=params, tags=tags)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Log `metrics` at `step`, but for those that a killed attempt has logged already."""
        from mlflow.entities import Metric

        client, now = self._connected(), int(time.time() * 1000)
        self._keys.assign(metrics)
        points = [(self._keys[name], value) for name, value in metrics.items()]
        new = [Metric(k, value, now, step) for k, value in points if not self._has(k, value, step)]
        client.log_batch(self.run_id, metrics=new)

    def log_image(self, tag: str, pixels: NDArray[np.uint8], step: int) -> None:
        """Log `pixels` for `tag` at `step`."""
        self._connected().log_image(
            self.run_id, pixels, key=self._image_keys[tag], step=step, synchronous=True
        )

    def close(self, status: Status) -> None:
        """End the tracked run. The `status` "stopped" is MLflow's KILLED."""
        if self.client is not None and not self._is_borrowed:
            self.client.set_terminated(self.run_id, _STATUSES[status])

    def state_dict(self) -> dict[str, Any]:
        """Return which run it is, and what the metrics are called there."""
        keys = {"keys": dict(self._keys), "image_keys": dict(self._image_keys)}
        return {"run_id": self.run_id, **keys}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self.run_id = state["run_id"]
        self._keys.replace(state["keys"].items())
        self._image_keys.replace(state["image_keys"].items())

    def _connected(self) -> Any:
        if self.client is None:
            self.open(None, resumes=True)
        return self.client

    def _earlier_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        if self.run_id is None:
            return None
        try:
            if (run := self.client.get_run(self.run_id)).info.lifecycle_stage == "active":
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        _log.warning("MLflow no longer has the run %s, so this starts a new one.", self.run_id)
        return None

    def _new_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        name = self._experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        if self.client.get_experiment_by_name(name) is None:
            try:
                self.client.create_experiment(name)
            except MlflowException as error:  # Another job of a sweep may have been quicker.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment_id = self.client.get_experiment_by_name(name).experiment_id
        tags = {key: str(value) for key, value in (self._tags or {}).items()}
        return self.client.create_run(experiment_id, tags=tags, run_name=self._run_name)

    def _has(self, key: str, value: float, step: int) -> bool:
        """MLflow cannot delete a point, so one that is replayed must not be added again."""
        if key not in self._stored:
            return False
        if (stored := self._stored[key]) is None:
            history = self.client.get_metric_history(self.run_id, key)
            stored = {_point(key, each.value, each.step) for each in history if each.step >= step}
            self._stored[key] = stored
        return _point(key, value, step) in stored


def _point(key: str, value: float, step: int) -> tuple[int, str]:
    """Times never repeat. A database holds the largest float in place of an infinity."""
    largest = sys.float_info.max
    return step, "" if key in _TIMES else repr(float(np.clip(value, -largest, largest)))


def _key(name: str) -> str:
    """MLflow takes what would be a plain relative path."""
    parts = re.sub(r"[^\w/. -]", "_", name[:_LONGEST_KEY]).split("/")
    return "/".join(re.sub(r"^(\.\.|\.?$)", "_", part) for part in parts)


def _image_key(tag: str) -> str:
    return re.sub(r"[^\w/. -]", "_", tag[:100], flags=re.ASCII) or "_"  # It goes into a file name.


def _flat(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, list) and value and all(isinstance(v, Mapping) for v in value):
            value = dict(enumerate(value))  # Such as several optimizers.
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
