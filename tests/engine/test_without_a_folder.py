"""`work_dir=None`, as a hyperparameter search uses it."""

from pathlib import Path

import optuna

import neutral_train as nt
from support import assert_same_bits, hook


def test_an_optuna_study_prunes_and_writes_nothing(kit, trainer_for):
    weights = {}

    def build(rate, work_dir):
        trainer = trainer_for(optimizer=nt.optim.SGD(rate), max_epochs=4, work_dir=work_dir)
        trainer.register_hook(
            nt.EvalHook(1, lambda: nt.evaluate(trainer.model, kit.batches(), "mse"))
        )
        return trainer

    def objective(trial):
        def report(trainer):
            trial.report(trainer.metric_storage["mse"].latest, trainer.cur_epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        trainer = build(trial.suggest_float("rate", 1e-4, 1, log=True), None)
        trainer.register_hook(hook(after_epoch=report))
        trainer.train()
        weights[trial.number] = kit.weights(trainer.model)
        return trainer.metric_storage["mse"].latest

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    for rate in (0.01, 0.001, 0.1, 0.0001):
        study.enqueue_trial({"rate": rate})
    study.optimize(objective, n_trials=4)
    assert [trial.state.name for trial in study.trials] == 2 * ["COMPLETE", "PRUNED"]
    assert list(Path().iterdir()) == []
    (again := build(study.best_params["rate"], "work_dir")).train()
    assert_same_bits(weights[study.best_trial.number], kit.weights(again.model))
