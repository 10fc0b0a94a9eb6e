"""Weights are never placed by a guess, nor left random by a slip in their names."""

import ast
import re

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import CheckpointError
from support import assert_same_bits, kit_for


def net(kit, layers, seed=0):
    """`layers` gives each dense layer's inputs and outputs, or a block's own layers."""
    children = {
        name: net(kit, each, 10 * (seed + n))
        if isinstance(each, dict)
        else kit.linear(*each, seed=seed + n)
        for n, (name, each) in enumerate(layers.items())
    }
    return kit.module(None, **children)


def advice(model, source, **options):
    """Return each `rename` that the refusal offers."""
    with pytest.raises(CheckpointError, match="nothing was loaded") as refusal:
        nt.load_weights(model, source, **options)
    return [ast.literal_eval(each) for each in re.findall(r"rename=({.*?})", str(refusal.value))]


A, B, C, D, OLD_HEAD, NEW_HEAD = (2, 3), (3, 4), (4, 5), (5, 5), (5, 9), (5, 2)
BLOCK = {"a": B, "b": C}

SLIPS = {
    "backbone": (
        {"encoder": BLOCK, "head": NEW_HEAD},
        {"backbone": BLOCK, "head": NEW_HEAD},
        {"encoder.": "backbone."},
    ),
    "block before a new head": (
        {"stem": A, "encoder": BLOCK, "fc": OLD_HEAD},
        {"stem": A, "backbone": BLOCK, "head": NEW_HEAD},
        {"encoder.": "backbone."},
    ),
    "first layer": (
        {"conv": A, "body": BLOCK, "fc": OLD_HEAD},
        {"stem": A, "body": BLOCK, "head": NEW_HEAD},
        {"conv.": "stem."},
    ),
    "head of equal shape": ({"a": C, "fc": OLD_HEAD}, {"a": C, "head": OLD_HEAD}, {"fc.": "head."}),
    "another number": (
        {"a": B, "fc1": C, "fc2": OLD_HEAD},
        {"a": B, "fc_0": C, "out": NEW_HEAD},
        {"fc1.": "fc_0."},
    ),
    "last layers beside an extra head": (
        {"a": B, "one": C, "two": D, "aux": OLD_HEAD},
        {"a": B, "hidden": C, "out": D},
        {"one.": "hidden.", "two.": "out."},
    ),
    "inside each block": (
        {"x": {"q": D, "out": D}, "y": {"q": D, "out": D}},
        {"x": {"query": D, "out": D}, "y": {"query": D, "out": D}},
        {"x.q.": "x.query.", "y.q.": "y.query."},
    ),
}


@pytest.mark.parametrize(("old", "new", "fix"), SLIPS.values(), ids=SLIPS)
def test_a_slip_is_refused_with_both_ways_out(kit, old, new, fix):
    saved, model = kit.weights(net(kit, old, seed=50)), net(kit, new)
    before = kit.weights(model)
    assert advice(model, saved) == [fix, dict.fromkeys(fix)]
    assert_same_bits(kit.weights(model), before)
    expected = before | {name: saved[name] for name in before if name in saved}
    nt.load_weights(model, saved, rename=dict.fromkeys(fix))
    assert_same_bits(kit.weights(model), expected)
    for was, now in fix.items():
        expected |= {now + n[len(was) :]: a for n, a in saved.items() if n.startswith(was)}
    nt.load_weights(model, saved, rename=fix)
    assert_same_bits(kit.weights(model), expected)


PARTIAL_LOADS = {
    "new head": ({}, {"head": NEW_HEAD}),
    "extra heads": ({"fc": OLD_HEAD, "aux": D}, {}),
    "head of another name and shape": ({"fc": OLD_HEAD}, {"head": NEW_HEAD}),
    "heads with one shape in common": (
        {"transform": D, "decoder": OLD_HEAD},
        {"pre_classifier": D, "classifier": NEW_HEAD},
    ),
    "nested heads with one shape in common": (
        {"projector": {"a": D, "b": OLD_HEAD}},
        {"classifier": {"a": D, "b": NEW_HEAD}},
    ),
    "one of several heads agrees": ({"words": OLD_HEAD, "next": NEW_HEAD}, {"labels": NEW_HEAD}),
    "two resized heads": ({"h1": OLD_HEAD, "h2": NEW_HEAD}, {"h1": NEW_HEAD, "h2": (5, 7)}),
}


@pytest.mark.parametrize(("old", "new"), PARTIAL_LOADS.values(), ids=PARTIAL_LOADS)
def test_a_real_partial_load_goes_through(kit, old, new):
    saved, model = kit.weights(net(kit, {"body": BLOCK} | old, 50)), net(kit, {"body": BLOCK} | new)
    expected = kit.weights(model) | {n: a for n, a in saved.items() if n.startswith("body")}
    nt.load_weights(model, saved)
    assert_same_bits(kit.weights(model), expected)


def test_a_deferred_head_of_another_name_is_no_slip(kit):
    model = kit.module(None, body=kit.linear(*C), head=kit.deferred_linear(2))
    report = nt.load_weights(model, kit.weights(net(kit, {"body": C, "fc": OLD_HEAD})))
    assert report.missing == ["head.weight", "head.bias"]


def test_the_advice_keeps_the_rename_that_was_given(kit):
    saved, model = kit.weights(net(kit, {"a": B, "b": C})), net(kit, {"x": B, "y": C})
    assert advice(model, saved, rename={"a": "x"})[0] == {"a": "x", "b.": "y."}


def test_an_array_of_another_name_in_its_layer(kit):
    saved = {"fc.kernel": np.ones((3, 2)), "fc.bias": np.ones(3)}
    assert advice(net(kit, {"fc": A}), saved)[0] == {"fc.kernel": "fc.weight"}


def test_wrappers_are_dropped_at_any_depth_unless_two_names_then_agree(kit):
    model, ones = net(kit, {"a": A, "b": {"c": B}}), np.ones((4, 3), "float32")
    nt.load_weights(model, {"b.module.c._orig_mod.weight": ones})
    assert np.array_equal(kit.weights(model)["b.c.weight"], ones)
    assert advice(
        model, {"a.bias": np.ones(3), "b.module.c.weight": ones, "b._orig_mod.c.weight": ones}
    )


def test_parts_saved_side_by_side_are_all_loaded(kit):
    old, model = (net(kit, {"net": BLOCK, "head": D}, seed) for seed in (50, 0))
    nt.load_weights(model, {"net": kit.weights(old.net), "head": kit.weights(old.head)})
    assert_same_bits(kit.weights(model), kit.weights(old))


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_both_implementations_of_a_normalisation_load_each_other_but_no_plain_layer(kind):
    import torch

    def models():
        homes = (torch.nn.utils, torch.nn.utils.parametrizations)
        return [getattr(home, kind)(torch.nn.Linear(3, 2)).eval() for home in homes]

    x, plain = torch.randn(4, 3), torch.nn.Linear(3, 2)
    for old, new in zip(models(), reversed(models()), strict=True):
        nt.load_weights(new, old.state_dict(), strict=True)
        torch.testing.assert_close(new(x), old(x))
        for model, source in ((plain, old), (old, plain)):
            with pytest.raises(CheckpointError, match="The source keeps weight as"):
                nt.load_weights(model, source.state_dict())


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"weight": np.ones((3, 2)), "weight_scale": np.ones(1)}, "as weight, weight_scale"),
        ({"weight_orig": np.ones((3, 2)), "weight_mask": np.ones((3, 2))}, "prune"),
        ({"weight": np.ones((2, 3))}, "other axes"),
        ({"weight": np.ones((3, 2, 1, 1))}, "other axes"),
        ({"weight": np.full((3, 2), 1j)}, "complex"),
    ],
)
def test_a_weight_in_another_form_is_neither_copied_nor_skipped(kit, arrays, cause):
    with pytest.raises(CheckpointError, match=cause):
        nt.load_weights(kit.linear(*A), arrays | {"bias": np.ones(3)})


@pytest.mark.needs("torch", "mxnet")
def test_norms_that_the_frameworks_define_differently():
    gluon_kit = kit_for("mxnet")
    import torch
    from mxnet.gluon import nn

    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.GroupNorm(2, 4))
    with pytest.raises(CheckpointError, match="GroupNorm has a scale for each group"):
        nt.load_weights(model, {"0.bias": np.ones(4), "1.gamma": np.ones(2)})
    unscaled = gluon_kit.sequential(nn.BatchNorm(scale=False, in_channels=2))
    with pytest.raises(CheckpointError, match="scale=False"):
        nt.load_weights(unscaled, {"0.weight": np.full(2, 3.0)})
    assert nt.load_weights(unscaled, {"0.weight": np.ones(2)}).loaded == ["0.gamma"]


@pytest.mark.needs("torch")
def test_an_export_is_paired_only_where_shapes_leave_one_way():
    kit = kit_for("torch")

    def exported(layers):
        saved = kit.weights(net(kit, layers, seed=50))
        return {"arg:" + name.replace(".", "_"): array for name, array in saved.items()}

    saved, model = exported({"dense0": C, "dense1": D}), net(kit, {"head": D, "body": C})
    nt.load_weights(model, saved, strict=True)
    assert np.array_equal(kit.weights(model)["head.weight"], saved["arg:dense1_weight"])
    saved, model = exported({"dense0": D, "dense1": D}), net(kit, {"head": D, "body": D})
    with pytest.raises(CheckpointError, match=r"'dense0_': 'head\.'.*check which is which"):
        nt.load_weights(model, saved)
    nt.load_weights(model, saved, strict=True, rename={"dense0_": "body.", "dense1_": "head."})
    assert np.array_equal(kit.weights(model)["head.weight"], saved["arg:dense1_weight"])
