import io
import json
import math
import os
import pty
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import neutral_train as nt
from neutral_train.errors import UsageError
from support import (
    environment,
    hook,
    jsonl_points,
    python_command,
    tensorboard_events,
    tensorboard_points,
)
from support.warm import run_warm


def test_lines_go_to_the_console_and_the_file(kit, trainer_for, capsys):
    def loss_fn(output, target):
        return {"fit": ((output - target) ** 2).mean()}

    trainer_for(loader=kit.batches(5), log_period=2, loss_fn=loss_fn).train()
    pattern = (
        r"Epoch: \[(\d)\]\[(\d)/4\]  ETA: 0:00:\d\d  total_loss: [\d.]+  fit: [\d.]+  "
        r"iter_time: [\d.]+  data_time: [\d.]+  lr: 0.1  max_mem: \d+M\n"
    )
    expected = [(epoch, inner) for epoch in "01" for inner in "134"]
    console = capsys.readouterr().out
    assert re.findall(pattern, console) == expected
    assert re.findall(pattern, Path("work_dir/log_rank0.txt").read_text()) == expected
    assert "\x1b" not in console


def test_training_and_evaluation_share_one_step_axis(trainer_for):
    trainer = trainer_for(max_iters=11, log_period=5)
    trainer.register_hook(nt.EvalHook(3, lambda: {"score": trainer.cur_iter / 2}))
    trainer.register_hook(hook(after_iter=lambda t: t.log(count=t.cur_iter)))
    trainer.train()
    for points in (tensorboard_points(), jsonl_points()):
        assert points["score"] == [(2, 1), (5, 2.5), (8, 4), (10, 5)]
        assert points["count"] == [(4, 2), (9, 4.5), (10, 5)]  # The window's mean.
        assert [step for step, _ in points["total_loss"]] == [4, 9, 10]


def test_metrics_file_is_strict_json_with_a_version(trainer_for):
    trainer = trainer_for(max_epochs=1)
    trainer.register_hook(nt.EvalHook(1, lambda: {'odd "name"\n': math.inf}))
    trainer.train()
    [line] = Path("work_dir/metrics.jsonl").read_text().splitlines()
    record = json.loads(line, parse_constant=pytest.fail)
    assert (record["iter"], record["epoch"], record["format_version"]) == (2, 0, 1)
    assert float(record['odd "name"\n']) == math.inf


def test_a_script_logger_on_the_same_file_doubles_nothing(trainer_for, capsys):
    logger = nt.setup_logger("neutral_train", "work_dir")
    try:
        trainer_for(max_epochs=1).train()
    finally:
        logger.handlers.clear()
        logger.propagate = True
    assert capsys.readouterr().out.count("Epoch: [0]") == 1
    assert Path("work_dir/log_rank0.txt").read_text().count("Epoch: [0]") == 1


def test_writer_options_reach_tensorboard(trainer_for):
    trainer = trainer_for()
    trainer.register_hook(nt.LoggerHook(1, "board", filename_suffix=".mine", flush_secs=5))
    trainer.train()
    assert [path.suffix for path in Path("board").iterdir()] == [".mine"]
    assert len(tensorboard_points("board")["lr"]) == 6


def test_a_terminal_gets_a_progress_bar(kit):
    script = """
        import sys, neutral_train as nt, support
        kit = support.kit_for(sys.argv[1])
        parts = kit.mlp(), nt.optim.SGD(0.1), None, kit.batches(5)
        nt.Trainer(*parts, max_epochs=2, log_period=2, loss_fn="mse").train()
    """
    ours, theirs = pty.openpty()
    command, env = python_command(script, kit.name), environment(TERM="xterm", COLUMNS="120")
    with subprocess.Popen(command, stdout=theirs, env=env):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", screen.decode())
    assert re.search(r"epoch 2 of 2 .+ 10/10 loss [\d.]+  ETA 0:00:00", text)
    assert "Epoch: [0][1/4]" not in text
    assert "Epoch: [0][1/4]" in Path("work_dir/log_rank0.txt").read_text()


def logged_pixels(tag):
    [event] = tensorboard_events().Images(tag)
    return np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))


def test_images_in_every_layout_and_range(kit, trainer_for):
    pixels = np.random.RandomState(0).randint(0, 256, (5, 7, 3)).astype(np.uint8)
    ranges = {"bytes": pixels, "floats": pixels.astype("float32"), "unit": pixels / 255}
    images = {
        f"{name}_{layout}_{source}": convert(values.transpose(axes))
        for name, values in ranges.items()
        for layout, axes in {"hwc": (0, 1, 2), "chw": (2, 0, 1)}.items()
        for source, convert in {"numpy": np.array, "native": kit.array}.items()
    }
    trainer = trainer_for(max_iters=1)
    trainer.register_hook(
        hook(after_iter=lambda t: [t.log_image(tag, image) for tag, image in images.items()])
    )
    trainer.train()
    for tag in images:
        np.testing.assert_array_equal(logged_pixels(tag), pixels, err_msg=tag)


def test_grey_batched_and_normalised_images(trainer_for):
    trainer = trainer_for()
    trainer.log_image("normalised", np.array([[-2.0, 0.0, 3.0]]))
    trainer.log_image("dark", np.array([[0.0, 1.0]]), value_range=(0, 255))
    trainer.log_image("batch", np.arange(3, dtype=np.uint8).reshape(3, 1, 1), layout="NHW")
    assert logged_pixels("normalised")[..., 0].tolist() == [[0, 102, 255]]
    assert logged_pixels("dark")[..., 1].tolist() == [[0, 1]]
    assert logged_pixels("batch")[..., 2].tolist() == [[0, 128, 1], [128] * 3, [2, 128, 128]]
    with pytest.raises(UsageError, match="layout='NHW'"):
        trainer.log_image("maps", np.zeros((5, 6, 7)))


@pytest.mark.parametrize("level", ["WARNING", "INFO"])
def test_the_root_loggers_console_doubles_nothing(kit, level):
    script = """
        import logging, sys, neutral_train as nt, support
        kit = support.kit_for(sys.argv[1])
        if sys.argv[2] == "INFO":
            logging.basicConfig(level="INFO", format="mine %(message)s")
        for name in "ab":
            parts = kit.mlp(), nt.optim.SGD(0.1), None, kit.batches()
            trainer = nt.Trainer(*parts, max_epochs=1, loss_fn="mse", work_dir=name)
            # As MXNet's schedulers do.
            trainer.register_hook(support.hook(before_iter=lambda t: logging.info("new rate")))
            trainer.train()
    """
    counts = tuple(text.count("Epoch: [0]") for text in run_warm(script, kit.name, level))
    assert counts == ((0, 2) if level == "INFO" else (2, 0))


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kit", ["torch"], indirect=True)  # A kernel is slow to start.
def test_a_notebook_gets_a_progress_bar(kit):
    from jupyter_client.manager import run_kernel

    code = f"""if True:
        import neutral_train as nt, support
        kit = support.kit_for({kit.name!r})
        parts = kit.mlp(), nt.optim.SGD(0.1), None, kit.batches(5)
        nt.Trainer(*parts, max_epochs=2, log_period=2, loss_fn="mse").train()
    """
    messages = []
    env = environment(IPYTHONDIR=os.getcwd())
    with run_kernel(env=env) as kernel:
        reply = kernel.execute_interactive(code, output_hook=messages.append, timeout=120)
    assert reply["content"]["status"] == "ok"
    drawn = [message for message in messages if "display_data" in message["msg_type"]]
    assert [message["msg_type"] for message in drawn].count("display_data") == 1
    assert drawn[-1]["msg_type"] == "update_display_data"
    assert '<progress value="10" max="10">' in drawn[-1]["content"]["data"]["text/html"]
    text = "".join(message["content"].get("text", "") for message in messages)
    assert "Epoch: [0][4/4]" in text and "Epoch: [0][1/4]" not in text and "Warning" not in text
