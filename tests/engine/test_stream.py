import pytest

import neutral_train as nt
from neutral_train.errors import DataError
from support import assert_same_bits, checkpoint_names, hook, rates_used


class Stream:
    def __init__(self, batches):
        self.batches = batches
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        yield from self.batches


@pytest.mark.parametrize("limit", [{"max_iters": 9}, {"max_epochs": 3}])
def test_a_stream_with_no_length_restarts(kit, trainer_for, limit):
    stream, schedule = Stream(kit.batches()), nt.schedules.Exponential(0.5)
    streamed = trainer_for(scheduler=schedule, loader=stream, **limit)
    listed = trainer_for(scheduler=schedule, work_dir="listed", **limit)
    rates = rates_used(streamed)
    streamed.train()
    listed.train()
    assert streamed.epoch_len is None
    assert stream.epochs == [0, 1, 2]
    assert rates == [0.1] * 3 + [0.05] * 3 + [0.025] * 3
    assert_same_bits(kit.weights(streamed.model), kit.weights(listed.model))
    assert checkpoint_names() == checkpoint_names("listed")


@pytest.mark.parametrize("limit", [{"max_iters": 4}, {"max_epochs": 2}])
def test_a_generator_that_runs_once_gets_a_clear_error(kit, trainer_for, limit):
    trainer = trainer_for(loader=(batch for batch in kit.batches()), **limit)
    with pytest.raises(DataError, match="runs only once"):
        trainer.train()
    assert checkpoint_names()


def test_a_generator_that_is_long_enough_loses_no_batch(kit, trainer_for):
    generator = (batch for batch in kit.batches(4))
    trainer_for(loader=generator, max_iters=3).train()
    assert len(list(generator)) == 1


def test_an_empty_loader_gets_a_clear_error(trainer_for):
    with pytest.raises(DataError, match="is empty"):
        trainer_for(loader=[])
    with pytest.raises(DataError, match="is empty"):
        trainer_for(loader=Stream([])).train()


@pytest.mark.parametrize("claimed", [2, 4])
def test_a_wrong_length_is_reported_once_and_loses_no_batch(
    kit, trainer_for, warnings_logged, claimed
):
    class Mislabelled(Stream):
        def __len__(self):
            return claimed

    wrong = trainer_for(loader=Mislabelled(kit.batches()), max_epochs=12 // claimed)
    right = trainer_for(max_epochs=4, work_dir="right")
    wrong.train()
    right.train()
    assert_same_bits(kit.weights(wrong.model), kit.weights(right.model))
    assert [f"len(data_loader) is {claimed}" in text for text in warnings_logged()] == [True]


def test_max_iters_steps_an_epoch_schedule_and_the_sampler_each_pass(kit, trainer_for):
    class Sampler(Stream):
        def __len__(self):
            return 24

    sampler = Sampler(range(24))
    loader = kit.native_loader(list(zip(*kit.data(), strict=True)), 8, sampler=sampler)
    trainer = trainer_for(scheduler=nt.schedules.Step(1, 0.5), loader=loader, max_iters=7)
    rates, epoch_stages = rates_used(trainer), []
    trainer.register_hook(hook(before_epoch=epoch_stages.append, after_epoch=epoch_stages.append))
    trainer.train()
    assert rates == [0.1] * 3 + [0.05] * 3 + [0.025]
    assert sampler.epochs == [0, 1, 2]
    assert not epoch_stages


def test_an_epoch_schedule_that_cannot_move_is_reported(trainer_for, warnings_logged):
    trainer_for(scheduler=nt.schedules.Step(1), max_iters=3, by_epoch=True).train()
    assert ["by_epoch=False" in text for text in warnings_logged()] == [True]
