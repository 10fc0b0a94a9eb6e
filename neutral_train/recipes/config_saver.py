"""Keeps a run's settings in its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neutral_train.config.yaml_file import dump
from neutral_train.distributed import is_main_process
from neutral_train.hooks import HookBase
from neutral_train.utils.files import unused_path, write_text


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
            # Settings that will train nothing must not pass for the run's.
            if path.read_bytes() == text.encode() or self.trainer.run_state.progress.is_finished:
                return
            path.rename(unused_path(path))
        write_text(path, text)

    def earlier_run_files(self) -> list[Path]:
        work_dir = Path(self.trainer.work_dir)
        return [*work_dir.glob("config.yaml"), *work_dir.glob("config.[0-9]*.yaml")]
