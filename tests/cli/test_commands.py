import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from neutral_train.backend.registry import frameworks, unavailable_reason
from neutral_train.cli import main
from support import run

COMMAND = [sys.executable, "-m", "neutral_train"]


def test_the_demo_ends_with_a_table(kit, capsys):
    assert main(["demo", "--backend", kit.name]) == 0
    title = frameworks()[kit.name].title
    row = re.search(rf"{title} +([\d.]+)% +[\d.]+ s +[\d,]+", capsys.readouterr().out)
    assert float(row[1]) >= 97


@pytest.mark.needs("torch")
def test_the_demo_says_when_this_python_has_no_mxnet(capsys, monkeypatch):
    reason = "MXNet does not support Python 9."
    monkeypatch.setattr(frameworks()["mxnet"], "unsupported_reason", lambda: reason)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "MXNet does not support Python 9." in output
    assert re.findall(r"(\S+) +[\d.]+% ", output) == ["PyTorch"]


@pytest.mark.slow
def test_doctor_finds_what_works(kit, capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(rf"ok +\w*{kit.name} [\d.]+", output, re.IGNORECASE)
    assert all(
        reason in output for reason in filter(None, map(unavailable_reason, frameworks().values()))
    )
    assert ('pass backend="torch"' in output) == ("absent" not in output)


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize(
    ("module", "source", "finding"),
    [
        ("mxnet", "raise OSError('libquadmath.so.0: cannot open')", "install libquadmath0"),
        ("cv2", "raise ImportError('libGL.so.1: cannot open')", "opencv-python-headless"),
        ("mxnet", "import os; os.abort()", "it crashed"),
    ],
)
def test_doctor_survives_a_broken_framework_and_names_the_fix(module, source, finding):
    Path("broken").mkdir()
    Path(f"broken/{module}.py").write_text(source)
    output = run([*COMMAND, "doctor"], status=1, PYTHONPATH="broken").stdout
    assert output.count("BROKEN") == 1
    assert finding in output


@pytest.mark.needs("mxnet")
def test_run_starts_an_unchanged_old_script():
    Path("old").mkdir()
    Path("old/helper.py").write_text("import numpy as np\nTYPE = np.float\n")
    Path("old/train.py").write_text(
        "import sys, helper, mxnet as mx, gluoncv\n"
        "if __name__ == '__main__':\n"
        "    print(sys.argv[1:], mx.nd.ones(2, dtype=helper.TYPE).sum().asscalar())\n"
        "    sys.exit(7)\n"
    )
    result = run([*COMMAND, "run", "old/train.py", "--lr", "1", "--help"], status=7)
    assert result.stdout == "['--lr', '1', '--help'] 2.0\n"


def test_run_reports_a_failure_as_python_would():
    Path("bad.py").write_text("1 / 0")
    error = run([*COMMAND, "run", "bad.py"], status=1).stderr
    assert error.startswith('Traceback (most recent call last):\n  File "bad.py", line 1')


@pytest.mark.parametrize("words", [["run", "gone.py"], ["train", "gone.yaml"], ["fly"], []])
def test_bad_usage_exits_with_2_and_no_traceback(words):
    error = run([*COMMAND, *words], status=2).stderr
    assert "error: " in error
    assert "Traceback" not in error


def test_a_reader_that_leaves_early_causes_no_traceback(kit, trainer_for):
    trainer_for().train()
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [*COMMAND, "inspect", "work_dir/checkpoints/epoch_1.safetensors"]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (141, "")


def test_a_broken_pipe_elsewhere_is_not_hidden(monkeypatch):
    def fail(args):
        raise BrokenPipeError

    monkeypatch.setattr("neutral_train.cli.doctor.run", fail)
    with open("output.txt", "w") as file, redirect_stdout(file), pytest.raises(BrokenPipeError):
        main(["doctor"])
