import os
import signal
import threading

import pytest

from neutral_train.errors import TrainingInterrupted
from support import (
    assert_same_bits,
    checkpoint_names,
    full_run,
    hook,
)
from support.warm import Job, run_warm

SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]


@pytest.fixture(autouse=True)
def usual_handlers():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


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
    [(3, "_after_boundary", "iter_3"), (5, "after_train", "epoch_1")],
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


def test_training_off_the_main_thread(trainer_for):
    thread = threading.Thread(target=trainer_for().train)
    thread.start()
    thread.join()
    assert checkpoint_names() == ["epoch_0.safetensors", "epoch_1.safetensors"]
