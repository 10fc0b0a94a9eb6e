"""`nt.predict` over a whole loader."""

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import DataError


def model_of(kit, function):
    return kit.module(lambda self, x: function(x), layer=kit.linear(1, 1))


LOADERS = {
    "ours": lambda kit, data: nt.data.Loader(data, 4, shuffle=True, drop_last=True),
    "with workers": lambda kit, data: nt.data.Loader(data, 4, workers=1),
    "native": lambda kit, data: kit.native_loader(data, 4, shuffle=True),
    "sampler": lambda kit, data: kit.native_loader(data, 4, sampler=[*range(10, -1, -1), 3]),
    "batches": lambda kit, data: kit.native_loader(
        data, 1 if kit.name == "torch" else None, batch_sampler=[[9, 0, 10], [*range(8, 0, -1)]]
    ),
    "stream": lambda kit, data: iter(nt.data.Loader(data, 4)),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("has_targets", [False, True])
def test_outputs_come_in_the_data_sets_order(kit, kind, has_targets):
    model, (x, y) = kit.mlp(norm=True, dropout=0.5), kit.data(11)
    loader = LOADERS[kind](kit, list(zip(x, y, strict=True)) if has_targets else list(x))
    np.testing.assert_allclose(nt.predict(model, loader), nt.predict(model, x), atol=1e-6)


def test_nested_outputs_keep_their_form_and_lengths_are_padded(kit):
    model = model_of(kit, lambda x: {"heads": [x, -x], "more": (x * 2, None), "size": len(x)})
    batches = [np.ones((2, 1), "float32"), np.ones((2, 2), "float32")]
    found = nt.predict(model, iter(batches))
    assert list(found) == ["heads", "more"] and found["more"][1] is None
    assert found["heads"][1].tolist() == [[-1, -100]] * 2 + [[-1, -1]] * 2


def test_a_list_with_an_item_for_each_sample_is_joined_as_a_list(kit):
    model = model_of(kit, lambda x: [{"boxes": row[: int(kit.numpy(row)[0])]} for row in x])
    data = np.array([[3, 0, 0], [1, 0, 0], [2, 0, 0]], "float32")
    found = nt.predict(model, nt.data.Loader(data, 2, shuffle=True))
    assert [each["boxes"].tolist() for each in found] == [[3, 0, 0], [1], [2, 0]]


def test_each_pass_has_its_own_augmentation(kit):
    noisy = nt.data.Loader(range(3), 2, collate=lambda samples: np.random.rand(len(samples), 4))
    assert (nt.predict(kit.mlp(), noisy) != nt.predict(kit.mlp(), noisy)).all()


def test_what_cannot_be_matched_with_the_samples_is_refused(kit):
    data = list(kit.data(6)[0])
    with pytest.raises(DataError, match=r"shape \(4, 3\) for 3 samples"):
        nt.predict(model_of(kit, lambda x: x.T), nt.data.Loader(data, 3))
    size = 1 if kit.name == "torch" else None
    with pytest.raises(DataError, match="gives 2 of the 6 samples"):
        nt.predict(kit.mlp(), kit.native_loader(data, size, batch_sampler=[[0, 5, 5]]))
    with pytest.raises(DataError, match="gave no batch"):
        nt.predict(kit.mlp(), iter([]))

    class Wrapper:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return iter(self.loader)

    assert len(nt.predict(kit.mlp(), Wrapper(nt.data.Loader(data, 4)))) == 6
    with pytest.raises(DataError, match="cannot be put in the data set's order"):
        nt.predict(kit.mlp(), Wrapper(nt.data.Loader(data, 4, shuffle=True)))


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("kit", ["mxnet"], indirect=True)
def test_an_mx_io_iterator_loses_its_padding_and_must_not_shuffle(kit):
    from mxnet.io import NDArrayIter

    model, (x, y) = kit.mlp(), kit.data(11)
    found = nt.predict(model, NDArrayIter(x, y, 4))
    np.testing.assert_allclose(found, nt.predict(model, x), atol=1e-6)
    with pytest.raises(DataError, match="data set's order"):
        nt.predict(model, NDArrayIter(x, y, 4, shuffle=True))


@pytest.mark.needs("torch")
def test_a_subsets_sampler_gives_its_rows_and_is_not_moved_on(kit):
    import torch

    generator, inputs, model = torch.Generator(), kit.data()[0], kit.mlp()
    sampler = torch.utils.data.SubsetRandomSampler([5, 1, 3], generator)
    before, outputs = (
        generator.get_state(),
        nt.predict(model, nt.data.Loader(inputs, 2, sampler=sampler)),
    )
    np.testing.assert_allclose(outputs, nt.predict(model, inputs[1:6:2]), atol=1e-6)
    assert torch.equal(generator.get_state(), before)
