"""Makes a run of a config: the task's parts, a Trainer around them, and its files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import neutral_train as nt
from neutral_train.backend.registry import backend_of_model, frameworks
from neutral_train.recipes.config import Config
from neutral_train.recipes.parts import build_trainer
from neutral_train.recipes.registry import task_of
from neutral_train.recipes.results import save_pictures
from neutral_train.recipes.saved_model import TaskRecord
from neutral_train.recipes.task import Scores
from neutral_train.utils.checks import check_int
from neutral_train.utils.files import write_text

_PICTURES = "val_pictures"


class Run:
    """`trainer` is ready to train."""

    def __init__(self, config: Config) -> None:
        task = task_of(config)
        with config.blaming():
            seed = check_int("seed", config.get("seed", 0))
        config.resolved.update(backend=None, work_dir=None, seed=seed)  # In the saved file's order.
        nt.set_random_seed(seed)
        self.training = training = task.prepare(config)
        backend = config.named_backend or backend_of_model(training.model).name
        config.resolved["backend"] = backend
        config.resolved["work_dir"] = config.work_dir
        self._scores: Scores | None = None
        self._best: nt.BestCheckpointHook | None = None
        if training.validate and (metric := training.best_metric):
            mode = "max" if metric.startswith(training.higher_is_better) else "min"
            self._best = nt.BestCheckpointHook(metric, mode)
        evaluate = self._logged_scores if training.validate else None
        self.trainer = build_trainer(config, training, evaluate)
        facts = {**training.record, "keeps_best": bool(self._best)}
        sides = training.trained_on, training.held_out
        record = TaskRecord(task.record_key, config.resolved, facts, *sides)
        self.trainer.register_hooks([record, _Files(training.files), *training.hooks])
        if self._best:
            self.trainer.register_hooks([_BestOfThisSet(record, self._best), self._best])
        ranks = f" in {nt.get_world_size()} processes" if nt.get_world_size() > 1 else ""
        where = f"{frameworks()[backend].title} on {self.trainer.device}{ranks}"
        print(f"{where}: {training.description}")

    def _logged_scores(self) -> Mapping[str, Any]:
        assert self.training.validate is not None
        self._scores = scores = self.training.validate()
        if nt.is_main_process():
            for name, picture in scores.pictures.items():
                self.trainer.log_image(name, np.asarray(picture), layout="HWC")
            save_pictures(scores.pictures, Path(str(self.trainer.work_dir), _PICTURES))
        return scores.values

    def outcome(self) -> str:
        """Say how well the trained model does, and where it is. Every rank calls this."""
        lines = []
        if validate := self.training.validate:
            if self._scores is None:  # The run was finished already.
                with self.trainer.run_state.evaluating():
                    self._scores = validate()
            lines.append(self._scores.text)
        if self._best and self._best.best is not None:
            lines.append(
                f"The best {self.training.best_metric} was {self._best.best:.4g}. evaluate, "
                f"predict and export take that checkpoint, {self._best.file_name}."
            )
        folder = self.trainer.work_dir
        return "\n".join([*lines, f"Checkpoints, logs and the resolved config are in {folder}"])


class _BestOfThisSet(nt.HookBase):
    """A score on other held-out images is none to beat."""

    def __init__(self, record: TaskRecord, best: nt.BestCheckpointHook) -> None:
        self._record, self._best, self._at_first = record, best, best.state_dict()

    def before_train(self) -> None:
        if self._record.has_other_held_out:
            self._best.load_state_dict(self._at_first)


class _Files(nt.HookBase):
    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def before_train(self) -> None:
        for name, text in self._texts.items() if nt.is_main_process() else ():
            write_text(Path(self.trainer.work_dir, name), f"{text}\n")

    def earlier_run_files(self) -> list[Path]:
        folder = Path(self.trainer.work_dir)
        texts = [folder / name for name in self._texts if (folder / name).exists()]
        return [*texts, *folder.glob(f"{_PICTURES}/*.png")]
