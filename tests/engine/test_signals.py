import os
import signal
import threading
import time
from contextlib import suppress

import pytest

import neutral_train as nt
from neutral_train.errors import TrainingInterrupted
from support import (
    assert_same_bits,
    checkpoint_names,
    full_run,
    hook,
    jsonl_points,
)
from support.warm import Job, run_warm

SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP]


@pytest.fixture(autouse=True)
def usual_handlers():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    on_hang_up = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # And nohup ignores this.
    yield
    signal.signal(signal.SIGINT, before)
    signal.signal(signal.SIGHUP, on_hang_up)


def send_at(iteration, *numbers, stage="before_iter"):
    def send(trainer):
        for number in numbers if trainer.cur_iter == iteration else ():
            signal.raise_signal(number)

    return hook(**{stage: send})


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_finishes_the_update_saves_and_exits(kit, number):
    handlers, stages = [signal.getsignal(each) for each in (*SIGNALS, signal.SIGCHLD)], []
    trainer = full_run.build(kit, "parts")
    trainer.register_hook(send_at(5, number))
    trainer.register_hook(
        hook(after_train=stages.append, on_exception=lambda t, e: stages.append(e))
    )
    with pytest.raises(SystemExit) as caught:
        trainer.train()
    assert (caught.value.code, stages) == (128 + number, [caught.value])
    assert "iter_6.safetensors" in checkpoint_names("parts")
    assert [signal.getsignal(each) for each in (*SIGNALS, signal.SIGCHLD)] == handlers
    full_run.build(kit, "parts").train()
    full_run.build(kit, "whole").train()
    full_run.assert_same_outcome("parts", "whole")


def test_a_second_ctrl_c_stops_at_once(trainer_for):
    trainer = trainer_for()
    trainer.register_hook(send_at(4, signal.SIGINT, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert checkpoint_names() == ["epoch_0.safetensors"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("iteration", "stage", "last"),
    [(2, "after_checkpoint", "epoch_0"), (5, "after_train", "epoch_1")],
)
def test_a_signal_at_an_awkward_moment_still_saves_and_exits(trainer_for, iteration, stage, last):
    trainer = trainer_for()
    trainer.register_hook(send_at(iteration, signal.SIGTERM, signal.SIGTERM, stage=stage))
    with pytest.raises(TrainingInterrupted):
        trainer.train()
    assert checkpoint_names()[-1] == f"{last}.safetensors"


def test_a_loader_that_the_signal_kills_costs_no_update(kit, trainer_for):
    class Dying(list):
        def __iter__(self):
            yield from self[:2]
            signal.raise_signal(signal.SIGTERM)
            raise RuntimeError("worker killed")

    with pytest.raises(TrainingInterrupted):
        trainer_for(loader=Dying(kit.batches())).train()
    assert checkpoint_names() == ["iter_1.safetensors"]
    resumed, whole = trainer_for(), trainer_for(work_dir="whole")
    resumed.train()
    whole.train()
    assert_same_bits(kit.weights(resumed.model), kit.weights(whole.model))


@pytest.mark.parametrize("loader", ["workers", "native"])
def test_a_job_scheduler_signals_every_process(kit, loader):
    script = """
        import sys, support
        from support import full_run
        kit = support.kit_for(sys.argv[1])
        loader = sys.argv[2]
        if loader == "native":
            loader = kit.native_loader(full_run.Augmented(kit), 4, num_workers=2)
        trainer = full_run.build(kit, "work_dir", loader)
        wait = lambda t: t.cur_iter == 6 and (print("ready", flush=True) or input())
        trainer.register_hook(support.hook(after_backward=wait))
        trainer.train()
    """
    with Job(script, kit.name, loader) as job:
        assert "ready\n" in job.stdout
        os.killpg(job.pid, signal.SIGTERM)  # The group that was made for this job just above.
        output, _ = job.finish(128 + signal.SIGTERM, typed="\n")
    assert "Stopped after 7 iterations" in output
    assert "iter_6.safetensors" in checkpoint_names()


def test_a_pool_that_cannot_replace_a_killed_worker_does_not_hold_up_the_exit(kit):
    script = """
        import multiprocessing, signal, sys, support
        from support import full_run
        pool = multiprocessing.get_context("fork").Pool(1)
        type(pool)._repopulate_pool_static = None  # As when the signal has killed a fork server.
        pool._pool[0].kill()
        pool._worker_handler.join()
        trainer = full_run.build(support.kit_for(sys.argv[1]), "work_dir")
        stop = lambda t: signal.raise_signal(signal.SIGTERM)
        trainer.register_hook(support.hook(before_iter=stop))
        trainer.train()
    """
    assert "Stopped after" in run_warm(script, kit.name, status=128 + signal.SIGTERM)[0]


class Stuck:
    """In a worker, it asks for a stop and then hangs."""

    def __init__(self, kit, at):
        self.samples, self.at, self.parent = list(zip(*kit.data(), strict=True)), at, os.getpid()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == self.at and os.getpid() != self.parent:
            time.sleep(1)
            os.kill(self.parent, signal.SIGTERM)
            time.sleep(200)
        return self.samples[index]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_stop_does_not_wait_for_a_worker_that_hangs(kit, trainer_for, monkeypatch, accumulate):
    def build(at=None, **options):
        loader = nt.data.Loader(Stuck(kit, at), 4, workers=2)
        return trainer_for(loader=loader, accumulate=accumulate, **options)

    monkeypatch.setattr("neutral_train.engine.signals._SECONDS_OF_PATIENCE", 0.2)
    with pytest.raises(TrainingInterrupted):
        build(at=13).train()
    resumed, whole = build(), build(work_dir="whole")
    resumed.train()
    whole.train()
    assert resumed.start_iter == 4 - accumulate
    assert_same_bits(kit.weights(resumed.model), kit.weights(whole.model))


def test_a_stop_does_not_wait_for_a_dataset_that_hangs_before_the_first_step(
    trainer_for, monkeypatch
):
    class Hanging(list):
        def __getitem__(self, index):
            signal.raise_signal(signal.SIGTERM)  # With MXNet, not in the main thread.
            threading.Event().wait()

    monkeypatch.setattr("neutral_train.engine.signals._SECONDS_OF_PATIENCE", 0.2)
    with pytest.raises(TrainingInterrupted):
        trainer_for(loader=nt.data.Loader(Hanging(range(24)), 4)).train()


def test_a_stop_cuts_a_long_evaluation_short_and_the_resume_makes_it(trainer_for, monkeypatch):
    def evaluate():
        signal.raise_signal(signal.SIGTERM)
        while True:
            with suppress(Exception):
                time.sleep(200)

    monkeypatch.setattr("neutral_train.engine.signals._SECONDS_OF_PATIENCE", 0.2)
    first, second = trainer_for(), trainer_for()
    first.register_hook(nt.EvalHook(1, evaluate))
    second.register_hook(nt.EvalHook(1, lambda: {"score": second.cur_epoch}))
    with pytest.raises(TrainingInterrupted):
        first.train()
    second.train()
    assert (second.start_iter, jsonl_points()["score"]) == (3, [(2, 0), (5, 1)])


def test_a_run_whose_torchrun_has_died_saves_and_stops(trainer_for, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    trainer = trainer_for()
    orphan = lambda t: t.cur_iter == 1 and monkeypatch.setattr(os, "getppid", lambda: -1)  # noqa: E731
    trainer.register_hook(hook(before_iter=orphan))
    with pytest.raises(TrainingInterrupted):
        trainer.train()
    assert checkpoint_names() == ["iter_1.safetensors"]


def test_training_off_the_main_thread(trainer_for):
    thread = threading.Thread(target=trainer_for().train)
    thread.start()
    thread.join()
    assert checkpoint_names() == ["epoch_0.safetensors", "epoch_1.safetensors"]
