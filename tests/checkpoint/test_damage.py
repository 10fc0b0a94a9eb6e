import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE
from textwrap import dedent

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from neutral_train.checkpoint.lock import exclusive
from neutral_train.errors import CheckpointError, UsageError
from support import ROOT, checkpoint_names, hook, run
from support.warm import Job, run_warm

FOLDER = Path("work_dir/checkpoints")
NEWEST = FOLDER / "epoch_1.safetensors"
TRAIN = """
    import os, signal, sys, neutral_train as nt, support
    kit = support.kit_for(sys.argv[1])
    parts = kit.mlp(), nt.optim.SGD(0.1), None, kit.batches()
    trainer = nt.Trainer(*parts, max_epochs=3, loss_fn="mse", max_num_checkpoints=1)
"""


def flip_a_weight(content):
    return content[:-20] + bytes([content[-20] ^ 1]) + content[-19:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-10],
        lambda content: content[:100],
        lambda content: b"",
        lambda content: bytes(len(content)),
        flip_a_weight,
        lambda content: content.replace(b'completed\\":6', b'completed\\":9', 1),
    ],
)
def test_the_newest_good_file_is_used_with_a_warning(trainer_for, warnings_logged, damage):
    trainer_for().train()
    NEWEST.write_bytes(damage(NEWEST.read_bytes()))
    with pytest.raises(CheckpointError, match=r"epoch_1\.safetensors is .*damaged"):
        trainer_for().load_checkpoint(NEWEST)
    trainer = trainer_for(max_epochs=3, max_num_checkpoints=2)
    trainer.train()
    assert trainer.start_iter == 3
    assert ["epoch_1.safetensors" in text for text in warnings_logged()] == [True]
    assert checkpoint_names() == ["epoch_1.safetensors", "epoch_2.safetensors"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"auto_resume":"true"', b'"auto_resume":"trud"'),
        (b'"saved_as":"epoch_1', b'"saved_as":"epoch_3'),
        (b'"sequence":"1"', b'"sequence":"0"'),
    ],
)
def test_one_flipped_bit_in_the_header_is_reported(trainer_for, warnings_logged, old, new):
    trainer_for().train()
    NEWEST.write_bytes(NEWEST.read_bytes().replace(old, new))
    trainer = trainer_for(max_epochs=3)
    trainer.train()
    [warning] = warnings_logged()
    assert trainer.start_iter == 3 and "epoch_1.safetensors" in warning and "damaged" in warning


def test_one_flipped_bit_in_a_released_header_is_reported(trainer_for):
    saved = ROOT / "tests/fixtures/format_1/torch/spec/checkpoints/iter_3.safetensors"
    FOLDER.mkdir(parents=True)
    (FOLDER / saved.name).write_bytes(
        saved.read_bytes().replace(b'resume":"true', b'resume":"trud')
    )
    with pytest.raises(CheckpointError, match=r"Every checkpoint .* is damaged"):
        trainer_for().train()


def test_finding_the_newest_needs_no_link_and_no_file_times(trainer_for):
    trainer_for(max_iters=11, checkpoint_period=1).train()
    for age, name in enumerate(checkpoint_names()):
        os.utime(FOLDER / name, (age, age))
    os.symlink("gone", FOLDER / "latest")
    trainer = trainer_for(max_iters=12)
    trainer.train()
    assert trainer.start_iter == 11


def test_a_folder_with_no_good_file_is_not_silently_restarted(trainer_for):
    trainer_for(max_epochs=1).train()
    (FOLDER / "epoch_0.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"Every checkpoint .* auto_resume=False"):
        trainer_for().train()
    trainer_for().train(auto_resume=False)
    assert len(load_file(FOLDER / "epoch_0.safetensors")) > 4


def test_a_newer_format_is_refused_not_passed_over(trainer_for):
    trainer_for().train()
    with safe_open(NEWEST, "numpy") as file:
        metadata = file.metadata() | {"format_version": "3"}
    save_file(load_file(NEWEST), NEWEST, metadata)
    with pytest.raises(
        CheckpointError, match=r"format version 3.*reads up to 2.*Upgrade neutral_train"
    ):
        trainer_for(max_epochs=3).train()


def test_a_kill_while_writing_costs_no_older_file(kit, trainer_for):
    script = f"""{TRAIN}
    def die_at_the_next_rename(trainer):
        if trainer.cur_epoch == 1:
            os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    trainer.register_hook(support.hook(after_epoch=die_at_the_next_rename))
    trainer.train()
    """
    run_warm(script, kit.name, status=-signal.SIGKILL)
    assert [name[-7:] for name in checkpoint_names()] == ["partial", "tensors"]
    trainer = trainer_for(max_epochs=3, max_num_checkpoints=1)
    trainer.train()
    assert (trainer.start_iter, checkpoint_names()) == (3, ["epoch_2.safetensors"])


def test_a_full_disk_costs_no_older_file(kit, trainer_for):
    script = f"""{TRAIN}
    import resource
    def fill_the_disk(trainer):  # The system now refuses to write past 5,000 bytes of any file.
        if trainer.cur_epoch == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    trainer.register_hook(support.hook(after_epoch=fill_the_disk))
    trainer.train()
    """
    _, error = run_warm(script, kit.name, status=1)
    assert "Cannot write work_dir/checkpoints/epoch_1.safetensors" in error
    assert checkpoint_names() == ["epoch_0.safetensors"]
    trainer = trainer_for()
    trainer.train()
    assert trainer.start_iter == 3


def test_two_live_runs_in_one_folder_are_refused(kit, trainer_for):
    script = f"""{TRAIN}
    wait = lambda trainer: print("training", flush=True) or input()
    trainer.register_hook(support.hook(before_iter=wait))
    trainer.train()
    """
    with Job(script, kit.name) as other:
        assert other.stdout.readline() == "training\n"
        with pytest.raises(UsageError, match=f"in use by process {other.pid}"):
            trainer_for().train()
    outer = trainer_for()  # A killed run leaves no lock behind.
    outer.register_hook(hook(after_iter=lambda t: trainer_for(work_dir="./work_dir").train()))
    with pytest.raises(UsageError, match="another Trainer in this process"):
        outer.train()


def test_a_forked_worker_that_outlives_its_run_holds_no_lock():
    script = """
        import os, pathlib, sys
        from neutral_train.checkpoint.lock import exclusive
        run = os.fork()
        if not run:
            with exclusive(pathlib.Path("work_dir")):
                if os.fork():
                    os._exit(0)
                sys.stdin.read()  # The worker stays until the test ends.
                os._exit(0)
        os.waitpid(run, 0)
        print("ended", flush=True)
    """
    with subprocess.Popen([sys.executable, "-c", dedent(script)], stdin=PIPE, stdout=PIPE) as job:
        assert job.stdout.readline() == b"ended\n"
        with exclusive(Path("work_dir")):
            assert f"process {os.getpid()} " in Path("work_dir/.lock").read_text()


def test_a_file_system_without_locks_gets_a_warning(monkeypatch, warnings_logged):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.lockf", refuse)
    with exclusive(Path("work_dir")):
        [warning] = warnings_logged()
    assert "work_dir cannot be locked" in warning and "No locks available" in warning


def test_a_work_dir_that_is_a_file_is_refused():
    Path("work_dir").touch()
    with pytest.raises(UsageError, match="Cannot write to work_dir"), exclusive(Path("work_dir")):
        pass


@pytest.mark.slow
def test_runs_killed_at_random_moments_finish_with_the_same_bits(kit):
    command = [sys.executable, ROOT / "benchmarks/soak.py", "--kills", 4, "--backend", kit.name]
    assert "4 kills" in run(command).stdout
