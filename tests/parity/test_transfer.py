import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neutral_train as nt
from neutral_train.errors import ConfigError, PairingError
from neutral_train.parity import WeightMap
from support import assert_same_bits, kit_for, twins
from support.twins import cnn, decoder, lstm, mlp, transformer


def outputs(kit, model, example):
    getattr(model, "eval", list)()
    return kit.numpy(model(kit.array(example)))


def scramble(kit, model, example):
    """Fresh weights would hide a swap."""
    outputs(kit, model, example)
    generator = np.random.RandomState(0)
    for name, parameter in nt.get_trainable_parameters(model, with_name=True):
        spread = 0 if "group" in name else 0.3
        nt.set_value(parameter, generator.normal(0.3 * (not spread), spread, parameter.shape))


def assert_same_outputs(sides, a, b, example):
    first, second = (outputs(kit, m, example) for kit, m in zip(sides.kits, (a, b), strict=True))
    np.testing.assert_allclose(second, first, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "variant", "method"),
    [
        *((family, None, "execution order") for family in (mlp, cnn, lstm, transformer, decoder)),
        (cnn, "shortcut first", "the flow of data"),
        (transformer, "key first", "the flow of data"),
    ],
)
def test_the_twin_then_gives_the_same_outputs(sides, family, variant, method):
    a, b, example = sides.twins(family, variant)
    scramble(sides.kits[0], a, example)
    b = twins.nested(twins.parts_of(sides.b), b)
    assert nt.parity.transfer(a, b, example).notes[0] == f"Paired by {method}, and proven."
    assert_same_outputs(sides, a, b, example)


def test_names_and_registration_order(sides):
    a, b, example = sides.twins(transformer, "key first")
    assert nt.parity.transfer(a, b, example).notes[0] == "Paired by name, and proven."
    assert_same_outputs(sides, a, b, example)  # Deferred weights of the first exist now too.
    first, second = sides.kits
    a = first.module(
        lambda n, x: n.p(x) - n.q(x), p=first.linear(4, 2), q=first.linear(4, 2, seed=5)
    )
    b = second.module(lambda n, x: -n.v(x) + n.u(x), u=second.linear(4, 2), v=second.linear(4, 2))
    weight_map = nt.parity.transfer(a, b, first.data()[0])
    assert weight_map["q.weight"] == "v.weight" and "registration order" in weight_map.notes[0]


@pytest.mark.needs("torch", "mxnet")
def test_a_scale_that_gluon_ignores_is_transferred_as_1_and_said(warnings_logged):
    gluon, torch = (twins.parts_of(name) for name in ("mxnet", "torch"))
    a, b = gluon.ready(gluon.batch_norm(3, scale=False)), torch.batch_norm(3)
    a(kit_for("mxnet").array(example := twins.example_for(cnn)))
    nt.set_value(a.gamma, np.full(3, 2.0)), nt.set_value(b.weight, np.full(3, 5.0))
    weight_map = nt.parity.transfer(a, b, example)
    assert b.weight.tolist() == [1, 1, 1] and (weight_map.filled, weight_map.ignored) == (
        {"weight": 1},
        ["gamma"],
    )
    report = nt.parity.compare(a, b, example)
    for text in (str(weight_map.notes), str(report), warnings_logged()[0]):
        assert "gamma is ignored by its BatchNorm (scale=False)" in text
    assert report.ok
    nt.set_value(b.weight, np.full(3, 5.0))
    with pytest.raises(PairingError, match="ignores the scale"):
        nt.parity.transfer(b, a, example)


@pytest.mark.needs("torch", "mxnet")
def test_three_projections_and_pytorchs_fused_attention():
    gluon, torch = (twins.parts_of(name) for name in ("mxnet", "torch"))

    def forward(net, x):
        return net.out(gluon.attend(net.query(x), net.key(x), net.value(x), 8**-0.5, 2))

    a = gluon.ready(
        gluon.module(forward, **{n: gluon.dense(8, 8) for n in ("query", "key", "value", "out")})
    )
    attention = torch.nn.MultiheadAttention(8, 1, batch_first=True)
    b = torch.module(lambda net, x: net.attention(x, x, x)[0], attention=attention)
    example = np.random.RandomState(0).randn(2, 5, 8).astype("float32")
    assert nt.parity.transfer(a, b, example)["key.weight"] == "attention.in_proj_weight#1/3"
    np.testing.assert_allclose(
        outputs(kit_for("torch"), b, example), outputs(kit_for("mxnet"), a, example), atol=1e-5
    )
    nt.testing.assert_same(a, b, example)
    nt.testing.assert_same(b, a, example)


def test_an_impossible_pairing_lists_the_candidates_and_copies_nothing(sides):
    a, b, example = sides.twins(mlp, "width")
    outputs(sides.kits[1], b, example)
    before = sides.kits[1].weights(b)
    with pytest.raises(
        PairingError, match=r"in a: second \(\w+, 12x12\).*in b: second \(\w+, 9x12\)"
    ):
        nt.parity.transfer(a, b, example)
    assert_same_bits(sides.kits[1].weights(b), before)


def test_an_ambiguous_pairing_lists_the_candidates_and_a_map_settles_it(sides):
    def build(kit, *names):
        spare = {name: kit.linear(2, 2, seed=seed) for seed, name in enumerate(names)}
        return kit.module(lambda net, x: net.used(x), used=kit.linear(4, 2), **spare)

    a, b, example = (
        build(sides.kits[0], "p", "q"),
        build(sides.kits[1], "u", "v"),
        sides.kits[0].data()[0],
    )
    with pytest.raises(PairingError, match="never reaches p, q, so each could be any of u, v"):
        nt.parity.transfer(a, b, example)
    assert nt.parity.transfer(a, b, example, weight_map={"p": "v"})["q.bias"] == "u.bias"
    np.testing.assert_array_equal(
        sides.kits[1].weights(b)["v.weight"], sides.kits[0].weights(a)["p.weight"]
    )
    with pytest.raises(
        PairingError, match=r"names 'usd', which the second model lacks. Did you mean 'used'"
    ):
        nt.parity.transfer(a, b, example, weight_map={"used": "usd"})


def test_equal_shapes_are_not_paired_by_a_guess_when_no_pairing_fits(sides):
    first, second = sides.kits
    a = first.module(
        lambda net, x: net.q(net.p(x)), p=first.linear(4, 4), q=first.linear(4, 4, seed=1)
    )
    b = second.module(
        lambda net, x: net.v(net.u(x)) * 2,
        u=second.linear(4, 4, seed=2),
        v=second.linear(4, 4, seed=3),
    )
    before = second.weights(b)
    with pytest.raises(PairingError, match="only by a guess"):
        nt.parity.transfer(a, b, first.data()[0])
    np.testing.assert_equal(second.weights(b), before)


def test_a_faulty_twin_gets_the_weights_and_a_warning(sides, warnings_logged):
    nt.parity.transfer(*sides.twins(cnn, "epsilon"))
    assert "not proven" in warnings_logged()[0]


@pytest.mark.needs("torch", "mxnet")
def test_group_norm_values_that_gluon_cannot_hold():
    a, b = (decoder(twins.parts_of(name)) for name in ("torch", "mxnet"))
    nt.set_value(a.group.weight, np.arange(4.0))
    with pytest.raises(PairingError, match="differ within a group"):
        nt.parity.transfer(a, b, twins.example_for(decoder))


def test_an_edited_map_is_followed(sides, tmp_path):
    a, b, example = sides.twins(transformer)
    nt.parity.transfer(a, b, example).save(path := tmp_path / "map.yaml")
    text = path.read_text().replace(": query.", ": spare.").replace(": key.", ": query.")
    path.write_text(text.replace(": spare.", ": key."))
    assert "not proven" in nt.parity.transfer(a, b, example, weight_map=path).notes[-1]
    np.testing.assert_array_equal(
        sides.kits[1].weights(b)["key.weight"], sides.kits[0].weights(a)["query.weight"]
    )


@given(st.dictionaries(st.text(min_size=1), st.text(min_size=1)), st.lists(st.text()))
def test_any_map_survives_its_file(pairs, ignored):
    (weight_map := WeightMap(pairs, {"a": 1.0}, ignored)).save("map.yaml")
    assert WeightMap.load("map.yaml") == weight_map


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pairs:\n  a: b\n  c:\n", "line 3: c needs one name"),
        ("pairs: {a: b}\nignord: [c]\n", "line 2: unknown key 'ignord'. Did you mean 'ignored'"),
        ("format_version: 2\npairs: {}\n", "Upgrade neutral_train"),
        ("a: b\n", "no weight map"),
        ("pairs: [a, b]\n", "pairs must hold"),
    ],
)
def test_a_faulty_map_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "map.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        WeightMap.load("map.yaml")


def test_layer_numbers_stay_as_typed(tmp_path):
    (tmp_path / "map.yaml").write_text("pairs:\n  1.10: 2.0\n  3: no\n")
    assert dict(WeightMap.load("map.yaml")) == {"1.10": "2.0", "3": "no"}


@pytest.mark.parametrize(
    ("pairs", "message"),
    [({"0.weight": "0"}, "one is a layer"), ({"0.weight#3/3": "0.weight"}, "parts count from 0")],
)
def test_a_slip_in_a_map_is_named(kit, pairs, message):
    with pytest.raises(PairingError, match=message):
        nt.parity.transfer(kit.mlp(), kit.mlp(), kit.data()[0], weight_map=pairs)


def test_a_whole_layer_can_be_ignored(kit):
    def model(seed, **spare):
        return kit.module(lambda net, x: net.used(x), used=kit.linear(4, 2, seed=seed), **spare)

    a, b = model(0, spare=kit.linear(3, 3)), model(1)
    nt.parity.transfer(a, b, kit.data()[0], weight_map=WeightMap(ignored=["spare"]))
    assert_same_bits(kit.weights(b.used), kit.weights(a.used))
