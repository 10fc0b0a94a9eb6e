"""Seeded mistakes in rules and in the written code. The check must catch each one that matters.

Whether one matters is decided without the check, by running the model with and without it.
"""

import ast
import os
import random
import re

import numpy as np
import pytest

from neutral_train.errors import ConversionError
from support.operator_cases import CASES

pytestmark = pytest.mark.needs("torch", "mxnet")

ROUNDS = int(os.environ.get("MUTATION_ROUNDS", "1"))  # More, for a wider search.
SWAPS = [
    (r"(?<![\w.])\d+(?![\w.])", lambda text: str(int(text) + 1)),
    (r"(?<![\w.])\d+\.\d+", lambda text: str(float(text) * 1.01)),
    (r"True|False", lambda text: str(text == "False")),
    (r" [-+*/<>] ", lambda text: dict(zip("-+*/<>", "+-/*><", strict=True))[text.strip()]),
    (r"\.detach\(\)", lambda text: ""),
]
IN_A_RULE = [
    *SWAPS,
    (r"_value\d+", lambda text: f"{text}.detach()"),
    (r"_value\d+", lambda text: f"({text} * 1.001)"),
    (r"_value\d+", lambda text: f"{text}.flip(-1)"),
    (r"_value\d+", lambda text: f"({text} if self.training else -{text})"),
]


def mutated(text, swaps, chance):
    places = [(match, swap) for pattern, swap in swaps for match in re.finditer(pattern, text)]
    if not places:
        return text
    match, swap = chance.choice(places)
    return text[: match.start()] + swap(match[0]) + text[match.end() :]


def behaviour(converted, shapes):
    """Outputs in both modes, gradients, statistics and what is frozen, with random weights."""
    import torch

    model, seen = converted.model, []
    torch.manual_seed(0)
    state = model.state_dict(keep_vars=True)
    weights = [state[places[0]] for _, places in sorted(converted.source.places.items())]
    for weight in weights:
        weight.data = weight.data + 0.2 * torch.rand(weight.shape)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for training in (False, True):
        torch.manual_seed(0)
        outputs = model.train(training)(*inputs)
        seen += outputs if isinstance(outputs, tuple) else [outputs]
    last = seen[-1]
    if last.requires_grad:
        last.backward(torch.cos(torch.arange(last.numel())).view_as(last).to(last))
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs + weights]
    frozen = torch.tensor([weight.requires_grad for weight in weights])
    means = [x for name, x in state.items() if name.endswith("running_mean")]
    return [x.detach().double().numpy() for x in (*seen, *gradients, *means, frozen)]


def matters(export, shapes, right):
    from neutral_train_convert.building import convert

    try:
        wrong = behaviour(convert(export), shapes)
    except Exception:
        return None  # A mistake that crashes tells little.
    return len(wrong) != len(right) or not all(
        a.shape == b.shape and np.allclose(a, b, 2e-4, 2e-5, equal_nan=True)
        for a, b in zip(wrong, right, strict=True)
    )


def is_caught(export, shapes):
    from neutral_train_convert.conversion import convert_and_verify

    try:
        convert_and_verify(export, shapes)
    except ConversionError as error:
        return "differs from" in str(error)
    return False


def fresh_export(mx, symbol, shapes):
    """Its weights are as an untrained model's, which hide the most."""
    from neutral_train_convert.export import Export

    given = dict(zip("abc", shapes, strict=False))
    arguments, _, states = symbol.infer_shape(**given)
    names, chance = (
        symbol.list_arguments() + symbol.list_auxiliary_states(),
        np.random.RandomState(0),
    )
    weights = {
        name: chance.randn(*shape)
        if len(shape) > 1
        else np.full(shape, name.endswith(("gamma", "var")))
        for name, shape in zip(names, arguments + states, strict=True)
        if name not in given
    }
    weights = {name: array.astype("float32") for name, array in weights.items()}
    return Export("it", {"both": symbol.tojson()}, weights, list(given))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_mistakes_in_rules(mx, monkeypatch, seed):
    from neutral_train_convert.building import convert
    from neutral_train_convert.operator import Operator

    results, layer, chance = Operator.results, Operator.layer, random.Random(seed)
    scope = {**vars(mx.sym), **{name: mx.sym.var(name) for name in "abc"}}
    norms = [(f"BatchNorm(a, eps=0.01, fix_gamma={fix})", [(2, 3, 4, 4)]) for fix in (True, False)]
    plain = [each.values for each in CASES if "float64" not in each.id]
    caught, missed = 0, []
    for expression, shapes in [*chance.sample(plain, 90), *norms * 5]:
        symbol, number, edits = eval(expression, scope), chance.random(), []

        def edit(op, text, swaps, symbol=symbol, number=number, edits=edits):
            if op._node.name == symbol[0].name:
                edits.append(text := mutated(text, swaps, random.Random(number)))
            return text

        def wrong_results(op, text, *args, edit=edit):
            return results(op, edit(op, text, IN_A_RULE), *args)

        def wrong_layer(op, kind, *args, weights=None, fixed=None, edit=edit, **kwargs):
            args, kwargs = ast.literal_eval(edit(op, repr((args, kwargs)), SWAPS))
            return layer(op, kind, *args, weights=weights, fixed=fixed, **kwargs)

        export = fresh_export(mx, symbol, shapes)
        right = behaviour(convert(export), shapes)
        with monkeypatch.context() as patch:
            if "nn." in convert(export).source.code.partition("__init__")[2] and number < 0.6:
                patch.setattr(Operator, "layer", wrong_layer)
            else:
                patch.setattr(Operator, "results", wrong_results)
            if matters(export, shapes, right):
                if is_caught(export, shapes):
                    caught += 1
                else:
                    missed.append((expression, edits[0]))
    print(f"{caught} caught")
    assert not missed and caught > 40


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_mistakes_in_the_written_code(mx, monkeypatch, seed):
    from neutral_train_convert import building

    sym, shapes = mx.sym, [(2, 3, 5, 5)]
    x, tied = sym.var("a"), sym.var("tied_weight")
    for n in range(2):
        y = sym.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=3, name=f"conv{n}")
        x = sym.relu(sym.BatchNorm(y, fix_gamma=n == 0, name=f"bn{n}") + x)
    x = sym.FullyConnected(sym.mean(x, axis=(2, 3)), tied, num_hidden=3, name="first")
    y = sym.FullyConnected(sym.tanh(x), tied, num_hidden=3, name="second")
    export = fresh_export(mx, y - x * sym.BlockGrad(y), shapes)
    export.graphs = {"train": export.graphs["both"], "eval": sym.softmax(y + x).tojson()}
    export.frozen = {"conv1_bias"}
    right, write, chance = (
        behaviour(building.convert(export), shapes),
        building.write_source,
        random.Random(seed),
    )
    code = building.convert(export).source.code
    called = sorted(set(re.findall(r"self\.\w+(?=\()", code)))
    names = sorted(set(re.findall(r"^ +(\w+) = ", code, re.MULTILINE)))
    swaps = [
        *SWAPS,
        (r"self\.\w+(?=\()", lambda text: chance.choice(called)),
        (rf"(?<![.\w])({'|'.join(names)})\b(?! =|:)", lambda text: chance.choice(names)),
        (rf"(?<![.\w])({'|'.join(names)})\b(?! =|:)", lambda text: f"{text}.detach()"),
    ]
    mutants = [mutated(code, swaps, chance) for _ in range(30)]
    for pattern, new in [
        (r"if self.training", "if not self.training"),
        (r"requires_grad_\(False\)", "requires_grad_(True)"),
        (r" = self\.\S+\.weight\n", " = nn.Parameter(torch.zeros(3, 3))\n"),
    ]:
        mutants.append(re.sub(pattern, new, code, count=1))
        assert mutants[-1] != code
    caught, missed = 0, []
    for mutant in mutants:
        monkeypatch.setattr(
            building,
            "write_source",
            lambda *args, mutant=mutant: write(*args)._replace(code=mutant),
        )
        if matters(export, shapes, right):
            if is_caught(export, shapes):
                caught += 1
            else:
                missed.append(set(mutant.splitlines()) - set(code.splitlines()))
    print(f"{caught} caught")
    assert not missed and caught > 8
