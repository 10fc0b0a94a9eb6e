"""The run that tests/fixtures/format_1 holds, stopped after four iterations.

Those files stand for what users have stored. Never rewrite them: a new format gets a new folder.
"""

import neutral_train as nt
from support.full_run import Augmented


def build(kit, work_dir, optimizer):
    model = kit.mlp(norm=True)
    optimizer = kit.native_adam(model, 0.01) if optimizer == "native" else nt.optim.AdamW(0.01)
    loader = nt.data.Loader(Augmented(kit), 7, shuffle=True)
    options = {"max_epochs": 3, "warmup_t": 5, "checkpoint_period": 0, "loss_fn": "mse", "seed": 0}
    schedule = nt.schedules.Plateau(patience=0)
    trainer = nt.Trainer(model, optimizer, schedule, loader, work_dir=work_dir, **options)
    trainer.register_hooks(
        [
            nt.LRUpdateHook("mse"),
            nt.EMAHook(0.5),
            nt.EvalHook(1, lambda: nt.evaluate(model, kit.batches(), "mse")),
            nt.EarlyStoppingHook("mse", "min", 5),
        ]
    )
    return trainer


def build_seeded(kit, work_dir):
    """Stopped after iteration 3, in mid-epoch. `end.safetensors` is what that release went on to.

    Its Loader then took no notice of the run's seed, and its schedule counted epochs.
    """
    loader = nt.data.Loader(Augmented(kit), 7, shuffle=True)
    options = {"max_epochs": 3, "checkpoint_period": 0, "loss_fn": "mse", "seed": 7}
    parts = kit.mlp(dtype="float64"), nt.optim.SGD(0.1, 0.9), nt.schedules.Cosine(9), loader
    return nt.Trainer(*parts, work_dir=work_dir, **options)
