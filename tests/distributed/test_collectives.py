import builtins
import io

import numpy as np
import pytest

import neutral_train as nt


def talk(kit):
    rank = nt.get_rank()
    large = np.arange(5000 * rank)
    values = {"array": kit.array(np.float32([rank, 4])), "number": 1 + rank, "numpy": np.ones(2)}
    mean, total = nt.reduce_dict(values), nt.reduce_dict(values, average=False)
    return {
        "place": (rank, nt.get_world_size(), nt.is_main_process()),
        "all_gather": nt.all_gather({"rank": rank}),
        "large": [each.sum() for each in nt.all_gather(large)],
        "gather": [len(each) for each in nt.gather(large, dst=1)],
        "mean": (kit.numpy(mean["array"]).tolist(), mean["number"], mean["numpy"].tolist()),
        "sum": (kit.numpy(total["array"]).tolist(), total["number"]),
    }


def test_the_functions_between_two_ranks(ranks):
    shared = {
        "all_gather": [{"rank": 0}, {"rank": 1}],
        "large": [0, 4999 * 2500],
        "mean": ([0.5, 4], 1.5, [1, 1]),
        "sum": ([1, 8], 3),
    }
    assert ranks.run(talk) == [
        shared | {"place": (0, 2, True), "gather": []},
        shared | {"place": (1, 2, False), "gather": [0, 5000]},
    ]


def talk_in_a_group(kit):
    nt.barrier()
    if kit.name == "torch":
        import torch.distributed

        group = torch.distributed.new_group([1, 2])
    else:
        from mpi4py import MPI

        group = MPI.COMM_WORLD.Split(nt.get_rank() > 0)
    if nt.get_rank():
        return nt.all_gather(nt.get_rank(), group), nt.gather(nt.get_rank(), 2, group)
    return None


@pytest.mark.slow
def test_a_group_of_the_engines_own(three_ranks):
    assert three_ranks.run(talk_in_a_group) == [None, ([1, 2], []), ([1, 2], [1, 2])]


def reduce_unlike(kit, first, second):
    nt.reduce_dict([first, second][nt.get_rank()])


@pytest.mark.parametrize(
    ("second", "message"),
    [({"b": 1}, "ranks 0 and 1 differ in a, b"), ({"a": [1, 2]}, "numbers of one shape")],
)
def test_reduce_dict_refuses_what_does_not_match(ranks, second, message):
    assert all(message in each.message for each in ranks.outcomes(reduce_unlike, {"a": 1}, second))


def test_without_a_launcher_there_is_one_rank():
    before = builtins.print
    assert nt.init_distributed() == (0, 0, 1) and builtins.print is before
    nt.barrier()
    assert (nt.all_gather("x"), nt.gather("x"), nt.reduce_dict({"a": 2})) == (
        ["x"],
        ["x"],
        {"a": 2},
    )
    with pytest.raises(nt.errors.UsageError, match="ranks run from 0 to 0"):
        nt.gather("x", dst=1)


def test_print_is_quiet_off_rank_0_but_files_are_written(monkeypatch, capsys):
    monkeypatch.setattr(builtins, "print", builtins.print)
    nt.setup_print_for_distributed(False)
    print("hidden"), print("forced", force=True), print("kept", file=(file := io.StringIO()))
    nt.setup_print_for_distributed(True)
    print("shown", force=False)
    assert (capsys.readouterr().out, file.getvalue()) == ("forced\nshown\n", "kept\n")


@pytest.mark.needs("mxnet")
def test_a_distributed_kvstore_or_several_contexts_show_the_way():
    from support import kit_for

    kit = kit_for("mxnet")
    import mxnet as mx

    model = kit.mlp()
    native = mx.gluon.Trainer(model.collect_params(), "sgd", kvstore="dist_sync")
    with pytest.raises(nt.errors.UsageError, match=r"kvstore 'dist_sync'.*torchrun"):
        nt.Trainer(model, native, None, kit.batches(), max_epochs=1)
    model.collect_params().reset_ctx([mx.cpu(0), mx.cpu(1)])
    with pytest.raises(nt.errors.UsageError, match=r"one context.*torchrun"):
        nt.Trainer(model, nt.optim.SGD(0.1), None, kit.batches(), max_epochs=1).train()
