"""The demo's last part: a run that stops on one backend and finishes on another."""

import logging
from pathlib import Path
from typing import Any

from neutral_train import optim, schedules
from neutral_train.backend.registry import frameworks, get_backend, wrap_model
from neutral_train.data import Loader
from neutral_train.debug.model_probe import ModelProbe
from neutral_train.hooks import HookBase
from neutral_train.misc import set_random_seed
from neutral_train.parity import transfer
from neutral_train.parity.measure import error
from neutral_train.recipes.classification.digits import read_digits
from neutral_train.trainer import Trainer

_STOP = 70  # In the middle of the second epoch.


class _Stop(HookBase):
    def after_iter(self) -> None:
        if self.trainer.cur_iter + 1 == _STOP:
            self.trainer.request_stop()


def show_hand_over(first: str, second: str, work_dir: Path) -> None:
    data = read_digits()

    def new_model(backend: str) -> Any:
        build: Any = get_backend(backend).builtin_model("mlp")
        model = build(data.input_shape, data.num_classes, hidden=64, dropout=0.0)
        wrap_model(model).cast("float64")
        return model

    def trainer_for(model: Any, name: str) -> Trainer:
        parts = optim.AdamW(0.01), schedules.Cosine(3), Loader(data.train, 32, shuffle=True)
        return Trainer(
            model, *parts, max_epochs=3, loss_fn="cross_entropy", work_dir=work_dir / name
        )

    set_random_seed(0)
    whole, begun, finished = new_model(first), new_model(first), new_model(second)
    example = next(iter(Loader(data.train, 4)))[0]
    transfer(whole, begun, example)
    weight_map = transfer(whole, finished, example)
    log = logging.getLogger("neutral_train")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        trainer_for(whole, "uninterrupted").train(auto_resume=False)
        stopped = trainer_for(begun, "begun")
        stopped.register_hook(_Stop())
        stopped.train(auto_resume=False)
        resumed = trainer_for(finished, "finished")
        resumed.load_checkpoint(stopped.work_dir, weight_map=weight_map)
        resumed.train()
    finally:
        log.setLevel(level)
    expected, actual = ModelProbe(whole).weights(), ModelProbe(finished).weights()
    worst = max(error(expected[name], actual[twin]) for name, twin in weight_map.items())
    titles = [frameworks()[name].title for name in (first, second)]
    print(
        f"Hand-over: an MLP in float64, stopped on {titles[0]} after {_STOP} of "
        f"{resumed.max_iters} updates and finished on {titles[1]}.\nIts weights differ from an "
        f"uninterrupted run's by {worst:.1e}."
    )
