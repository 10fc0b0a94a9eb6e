import gzip
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neutral_train as nt
from neutral_train.errors import UsageError
from neutral_train.utils.text import table
from support import run_python


@given(st.lists(st.floats(-1e6, 1e6), min_size=1), st.integers(1, 6))
def test_history_buffer_matches_numpy(values, window):
    history = nt.HistoryBuffer(window)
    for value in values:
        history.update(value)
    assert (history.latest, history.avg, history.global_avg, history.global_sum) == pytest.approx(
        (values[-1], np.mean(values[-window:]), np.mean(values), np.sum(values)), abs=1e-6
    )


def test_metric_storage(kit):
    storage = nt.MetricStorage(window_size=2)
    for value in (9, kit.array(np.array([3.0])), np.float32(1)):
        storage.update(loss=value)
    storage.update(7, smooth=False, score=1)
    storage.update(9, smooth=False, score=3)
    assert storage.values_maybe_smooth == {"loss": (2, 2.0), "score": (9, 3.0)}
    with pytest.raises(UsageError, match=r"'loss' must be one number, but has shape \(2,\)"):
        storage.update(score=0, loss=kit.array(np.ones(2)))
    assert storage["score"].latest == 3
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        storage["los"]


def test_setup_logger_doubles_nothing_and_prints_on_rank_0_only(capsys):
    for rank in (0, 1):
        nt.setup_logger(f"script{rank}", "logs", rank)
        logger = nt.setup_logger(f"script{rank}", "logs", rank)
        logger.info("from rank %d", rank)
        logger.debug("hidden")
        assert Path(f"logs/log_rank{rank}.txt").read_text().endswith(f"] from rank {rank}\n")
        assert Path(f"logs/log_rank{rank}.txt").read_text().count("\n") == 1
    assert [line[11:] for line in capsys.readouterr().out.splitlines()] == ["from rank 0"]


def test_set_random_seed(kit):
    def draws(seed):
        return nt.set_random_seed(seed), random.random(), np.random.rand(), kit.uniform()

    assert draws(3) == draws(3)
    assert all(a != b for a, b in zip(draws(3), draws(4), strict=True))
    picked = draws(None)
    assert picked == draws(picked[0]) != draws(-1)


def test_a_framework_that_is_imported_later_is_seeded_then(kit):
    script = """
        import sys, neutral_train as nt, support
        nt.set_random_seed(6)
        nt.set_random_seed(7)
        assert sys.argv[1] not in sys.modules
        print(float(support.kit_for(sys.argv[1]).uniform()))
    """
    nt.set_random_seed(7)
    assert float(run_python(script, kit.name)) == kit.uniform()


def test_collect_env():
    rows = dict(line.split("  ", 1) for line in nt.collect_env().splitlines())
    expected = {"Platform", "Python", "PyTorch", "MXNet/Gluon", "GPUs", "TorchVision", "OpenCV"}
    assert expected < rows.keys()
    assert rows["NumPy"].strip() == np.__version__


def test_a_table_keeps_text_as_it_is_on_any_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "10")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long = "word " * 100 + "end"
    rows = [("[red]", 1, ":cat:"), ("  猫", 22, long), ("\x1b", "", "")]
    assert table(rows, right=[1]) == f"[red]   1  :cat:\n  猫   22  {long}\n\\x1b"


def test_symlink_replaces_even_a_dangling_link():
    nt.symlink("gone", "latest")
    nt.symlink("new", "latest")
    assert os.readlink("latest") == "new"
    with pytest.raises(FileExistsError):
        nt.symlink("other", "latest", overwrite=False)


def test_verbose_print(capsys):
    say = nt.verbose_print(level=2, prefix=">")
    say("quiet", l=1)
    say("a", "b", l=2, end="!")
    nt.verbose_print()("plain")
    assert capsys.readouterr().out == "> a b!plain\n"


def test_gpickle_is_gzipped_pickle_and_a_failed_dump_loses_nothing():
    data = {"a": [1, 2.5, None]}
    nt.gpickle.dump(data, "data.gz")
    with pytest.raises(TypeError):
        nt.gpickle.dump((n for n in ()), "data.gz")
    assert pickle.loads(gzip.decompress(Path("data.gz").read_bytes())) == data
    assert nt.gpickle.load("data.gz") == nt.gpickle.loads(nt.gpickle.dumps(data)) == data
    assert os.listdir() == ["data.gz"]
