"""Keeps a run's settings in its folder."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from neutral_train._checks import listing
from neutral_train._files import unused_path, write_text
from neutral_train._yaml import dump, read_document
from neutral_train.distributed import is_main_process
from neutral_train.errors import ConfigError
from neutral_train.hooks import HookBase

_log = logging.getLogger("neutral_train")


class ConfigSaver(HookBase):
    """Writes config.yaml once the run has been accepted. A different older one is kept."""

    def __init__(self, resolved: Mapping[str, Any]) -> None:
        self._resolved = resolved

    def before_train(self) -> None:
        if not is_main_process():
            return
        path = Path(self.trainer.work_dir) / "config.yaml"
        text = dump(dict(self._resolved))
        if path.exists():
            if path.read_bytes() == text.encode():
                return
            if self.trainer.start_iter:
                self._report_changes(path)
            if self.trainer._progress.is_finished:  # The new settings will train nothing.
                return
            path.rename(unused_path(path))
        write_text(path, text)

    def _report_changes(self, path: Path) -> None:
        try:
            before = dict(_flatten(read_document(path).data))
        except ConfigError:
            return
        changed = [key for key, value in _flatten(self._resolved) if before.get(key) != value]
        if changed:
            _log.warning(
                "Continuing the run in this folder with changed settings: %s. To start again, "
                "pass --fresh or another --work-dir.",
                listing(changed),
            )


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
