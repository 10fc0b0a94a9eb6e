"""The run that tests/fixtures/format_2 holds, stopped after four iterations.

Those files stand for what users have stored. Never rewrite them: a new format gets a new folder.
"""

import numpy as np
from ml_dtypes import bfloat16

import neutral_train as nt


class Narrow(nt.HookBase):
    """Holds one of the framework's bfloat16 arrays."""

    values = None

    def before_train(self):
        state = self.trainer.run_state
        if self.values is None:
            values = np.array([1.5, -(2.0**-100)], bfloat16)
            self.values = state.backend.arrays.from_numpy(values, state.model.device)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def build(kit, work_dir):
    """A tied layer, a frozen one that is left out, and averages of both."""
    tied, frozen = kit.linear(4, 4), kit.linear(4, 2, seed=2)
    nt.freeze_module(frozen)
    model = kit.sequential(tied, kit.tanh(), tied, frozen)
    options = {"max_epochs": 3, "checkpoint_period": 0, "loss_fn": "mse", "work_dir": work_dir}
    parts = model, nt.optim.AdamW(0.01), None, kit.batches()
    trainer = nt.Trainer(*parts, checkpoint_frozen=False, **options)
    trainer.register_hooks(
        [
            Narrow(),
            nt.EMAHook(0.5),
            nt.EvalHook(1, lambda: {"age": trainer.cur_epoch}),
            nt.BestCheckpointHook("age", "min", keep=2, restore=True),
        ]
    )
    return trainer
