"""Each planted fault is named, and nothing else."""

import runpy

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.config.yaml_file import read_document
from neutral_train.recipes.config import Config
from neutral_train.recipes.run import Run
from support import ROOT, kit_for


class Setup:
    """A healthy classifier, for a fault to change."""

    def __init__(self, kit):
        self.kit = kit
        self.inputs = np.random.RandomState(0).randn(96, 6)
        self.labels = self.inputs[:, :3].argmax(1)
        self.layers = [kit.linear(6, 16), kit.relu(), kit.linear(16, 3, seed=2)]
        self.loss, self.model, self.optimizer, self.batches = "cross_entropy", None, None, None

    def append(self, function):
        self.layers.append(self.kit.layer(function))

    def set_weight(self, function):
        nt.set_value(self.layers[0].weight, function(self.kit.weights(self.layers[0])["weight"]))

    def diagnose(self):
        model = self.kit.sequential(*self.layers) if self.model is None else self.model
        batches = self.batches or nt.data.Loader(nt.data.ArrayDataset(self.inputs, self.labels), 24)
        optimizer = self.optimizer or nt.optim.SGD(0.1)
        return nt.debug.diagnose(
            nt.Trainer(model, optimizer, None, batches, max_epochs=1, loss_fn=self.loss)
        )


FAULTS = []


def fault(check, text):
    return lambda plant: FAULTS.append(pytest.param(plant, check, text, id=plant.__name__))


@fault("nonfinite_data", "batch[0] has 1 NaN of 144 values in batch 2")
def nan_in_a_later_batch(s):
    s.inputs[50, 0] = np.nan


@fault("unnormalised_input", "0..255")
def raw_pixels(s):
    s.inputs = np.clip(s.inputs * 60 + 128, 0, 255).round()


@fault("constant_input", "all 96 samples are the same")
def constant_inputs(s):
    s.inputs[:] = s.inputs[0]


@fault("repeated_data", "batch 1 is the same as batch 0")
def workers_that_give_the_same_batches(s):
    s.batches = [(s.inputs[n : n + 24], s.labels[n : n + 24]) for n in (0, 0, 24, 24)]


@fault("label_range", "The label 3 is out of range")
def labels_from_1(s):
    s.labels = s.labels + 1


@fault("label_range", "The label -1 is out of range")
def a_negative_label_under_the_frameworks_loss(s):
    s.labels[70], s.loss = -1, s.kit.cross_entropy_loss()


@fault("double_softmax", "applies softmax again")
def softmax_twice(s):
    s.append(s.kit.softmax)


@fault("double_softmax", "applies softmax again")
def softmax_twice_in_a_model_that_returns_its_loss(s):
    def forward(net, batch):
        return net.loss(s.kit.softmax(net.body(batch[0])), batch[1])

    s.model = s.kit.module(
        forward, body=s.kit.sequential(*s.layers), loss=s.kit.cross_entropy_loss()
    )
    s.loss = None


@fault("double_softmax", "applies softmax again")
def softmax_twice_on_one_of_several_outputs(s):
    s.append(lambda x: {"extra": x * 2, "scores": s.kit.softmax(x)})
    s.loss = lambda outputs, labels: s.kit.cross_entropy_loss()(outputs["scores"], labels)


@fault("label_range", "labels run from 0 to 2")
def a_sequence_with_the_classes_last(s):
    s.layers[2] = s.kit.linear(16, 15)
    s.append(lambda x: x.reshape(-1, 5, 3))
    s.labels = np.arange(480).reshape(96, 5) % 4
    s.loss = lambda x, y: s.kit.cross_entropy_loss()(x.reshape(-1, 3), y.reshape(-1))


@fault("broadcast", "every output with every target")
def a_column_against_a_row(s):
    s.layers[2] = s.kit.linear(16, 1)
    s.labels, s.loss = np.float32(s.labels), lambda x, y: ((x - y) ** 2).mean()


@fault("double_sigmoid", "applies it again")
def sigmoid_twice(s):
    s.layers.append(s.kit.sigmoid())
    s.labels, s.loss = np.eye(3)[s.labels], "bce_with_logits"


@fault("log_probabilities", "the model gives logits")
def logits_for_log_probabilities(s):
    s.loss = s.kit.log_likelihood_loss()


@fault("log_probabilities", "the model gives probabilities")
def probabilities_for_log_probabilities(s):
    s.append(s.kit.softmax)
    s.loss = lambda output, labels: -s.kit.pick(output, labels)


@fault("probabilities", "the model gives logits")
def logits_for_probabilities(s):
    s.loss = lambda output, labels: -s.kit.pick(output, labels).log()


@fault("log_zero", "log(0)")
def log_of_softmax(s):
    s.loss = lambda output, labels: -s.kit.pick(s.kit.softmax(output).log(), labels)


@fault("log_zero", "log(0)")
def binary_loss_without_a_clamp(s):
    s.layers.append(s.kit.sigmoid())
    s.labels, s.loss = (
        np.eye(3)[s.labels],
        lambda p, y: -(y * p.log() + (1 - y) * (1 - p).log()).mean(),
    )


@fault("initialisation", "0.weight is initialised to all zero")
def zero_weights(s):
    s.set_weight(np.zeros_like)


@fault("initialisation", "scale of 0.weight is too large")
def huge_weights(s):
    s.set_weight(lambda weight: weight * 100)


@fault("initialisation", "scale of 0.weight is too small")
def tiny_weights(s):
    s.set_weight(lambda weight: weight / 1e4)


@fault("optimizer", "leaves out 2.weight, 2.bias")
def a_head_left_out(s):
    s.optimizer = s.kit.native_sgd(s.layers[0], 0.1)


@fault("optimizer", "2 parameters that belong to another model")
def an_optimizer_that_holds_another_model(s):
    s.optimizer = s.kit.native_sgd(s.kit.sequential(*s.layers, s.kit.linear(2, 2)), 0.1)


@fault("no_gradient", "0.weight, 0.bias gets no gradient")
def detached(s):
    s.layers[1] = s.kit.layer(lambda x: x.detach())


@fault("no_gradient", "0.weight gets no gradient: it is exactly zero")
def rounded(s):
    s.layers[1] = s.kit.layer(lambda x: x.sign())


@fault("nonfinite_step", "gradient of the layer '1'")
def a_root_of_zero(s):
    s.layers[1] = s.kit.layer(lambda x: (x * 0).sqrt())


@fault("step", "got 24x16, but expects 12 features")
def a_layer_of_the_wrong_width(s):
    s.layers[2] = s.kit.linear(12, 3)


@fault("overfit", "cannot overfit 16 samples")
def targets_out_of_the_activations_reach(s):
    s.layers.append(s.kit.tanh())
    s.labels, s.loss = s.inputs[:, :3] + 10, "mse"


@pytest.mark.parametrize(("plant", "check", "text"), FAULTS)
def test_a_planted_fault_is_named(kit, plant, check, text):
    plant(setup := Setup(kit))
    report = setup.diagnose()
    # A sick start may fail to overfit as well.
    findings = [each for each in report.findings if each.check != "overfit" or check == "overfit"]
    assert [each.check for each in findings] == [check], report
    assert text in findings[0].message and findings[0].message in str(report) and not report.ok


def plain(s):
    pass


def log_softmax_and_its_loss(s):
    s.append(lambda x: x.log_softmax(1) if s.kit.name == "torch" else x.log_softmax())
    s.loss = s.kit.log_likelihood_loss()


def a_linear_regression_on_noise(s):
    s.layers, s.loss = [s.kit.linear(6, 2)], "mse"
    s.labels = np.random.RandomState(1).randn(96, 2)


def one_small_positive_logit(s):
    s.layers[2], s.loss, s.labels = s.kit.linear(16, 1), "bce_with_logits", s.labels % 2 * 1.0
    nt.set_value(s.layers[2].weight, np.linspace(0.001, 0.01, 16)[None])
    nt.set_value(s.layers[2].bias, [0.1])


def ignored_labels(s):
    s.labels[::7] = -100


def a_label_that_the_loss_masks(s):
    def loss(output, labels):
        counts = s.kit.numpy(labels) != 255
        kept = s.kit.array(np.flatnonzero(counts))
        return s.kit.cross_entropy_loss()(output[kept], labels[kept])

    s.labels[::7], s.loss = 255, loss


def soft_labels(s):
    s.labels = np.random.RandomState(0).dirichlet([2, 2, 2], 96)


def an_id_before_the_input(s):
    s.batches = [({"id": np.arange(24) + 99, "x": s.inputs[:24]}, s.labels[:24])]
    s.layers.insert(0, s.kit.layer(lambda inputs: inputs["x"]))


def tokens(s):
    s.layers = [s.kit.embedding(200, 4), s.kit.flatten(), s.kit.linear(24, 3)]
    s.inputs = np.random.RandomState(0).randint(200, size=(96, 6))


def frozen_deferred_and_normalised(s):
    nt.freeze_module(s.layers[0])
    s.layers[1:] = [
        s.kit.deferred_linear(16),
        s.kit.batch_norm(16),
        s.kit.relu(),
        s.kit.dropout(0.2),
        s.layers[2],
    ]


HEALTHY = [
    plain,
    log_softmax_and_its_loss,
    a_linear_regression_on_noise,
    one_small_positive_logit,
    ignored_labels,
    a_label_that_the_loss_masks,
    soft_labels,
    an_id_before_the_input,
    tokens,
    frozen_deferred_and_normalised,
]


@pytest.mark.parametrize("change", HEALTHY, ids=lambda change: change.__name__)
def test_a_healthy_run_has_no_findings(kit, change):
    change(setup := Setup(kit))
    assert str(setup.diagnose()) == "No findings."


def test_the_example_config_is_healthy_and_its_watch_stays_quiet(kit, warnings_logged):
    overrides = [f"backend={kit.name}", "trainer.max_epochs=1"]
    config = Config(read_document(ROOT / "examples/digits.yaml"), overrides)
    trainer = Run(config).trainer
    assert nt.debug.diagnose(trainer).findings == []
    trainer.register_hook(nt.debug.WatchHook(period=10))
    trainer.train()
    assert warnings_logged() == []


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("train_torch.py", marks=pytest.mark.needs("torch")),
        pytest.param("train_gluon.py", marks=pytest.mark.needs("mxnet")),
        pytest.param("gan.py", marks=pytest.mark.needs("torch")),
        pytest.param("gan_gluon.py", marks=pytest.mark.needs("mxnet")),
    ],
)
def test_the_example_scripts_are_healthy(name, monkeypatch):
    def diagnose_instead(trainer, *args, **kwargs):
        raise SystemExit(nt.debug.diagnose(trainer))

    monkeypatch.setattr(nt.Trainer, "train", diagnose_instead)
    monkeypatch.setattr("sys.argv", [name])
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert caught.value.code.findings == []


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    "what", ["packed", "in place", "checkpoint", "reentrant", "bfloat16", "generator"]
)
def test_awkward_pytorch_models_are_healthy_too(what):
    import torch
    from torch.utils.checkpoint import checkpoint

    def middle(net, x):
        if what == "packed":
            packed = torch.nn.utils.rnn.pack_sequence(list(torch.stack([x, x], 1)))
            return net.lstm(packed)[0].data[len(x) :]
        if what == "in place":
            net.relu(x := x * 9)
            return (x + 1).log()
        if what == "generator":
            return x + torch.rand(x.shape, generator=generator) / 100
        return (
            checkpoint(net.relu, x.clone(), use_reentrant=what == "reentrant")
            if what != "bfloat16"
            else x
        )

    setup, generator = Setup(kit_for("torch")), torch.Generator()
    parts = (
        {"lstm": torch.nn.LSTM(16, 16)}
        if what == "packed"
        else {"relu": torch.nn.ReLU(what == "in place")}
    )
    setup.layers[1] = setup.kit.module(middle, **parts, generator=generator)
    setup.model = setup.kit.sequential(*setup.layers).to(
        torch.bfloat16 if what == "bfloat16" else None
    )
    state = generator.get_state()
    assert str(setup.diagnose()) == "No findings." and torch.equal(generator.get_state(), state)


def test_a_loader_keeps_its_workers(kit, trainer_for):
    loader = kit.native_loader(list(zip(*kit.data(), strict=True)), 8, num_workers=1)
    trainer = trainer_for(loader=loader)
    nt.debug.diagnose(trainer, overfit_steps=0)
    trainer.train()
    assert trainer.cur_iter == 5


@pytest.mark.needs("torch")
def test_a_loss_called_with_keywords_inside_a_layer_named_like_an_embedding():
    import torch

    class PatchEmbedding(torch.nn.Linear):
        pass

    def forward(net, batch):
        return net.loss(input=net.patches(batch[0]), target=batch[1])

    s = Setup(kit_for("torch"))
    s.loss = None
    s.model = s.kit.module(forward, patches=PatchEmbedding(6, 3), loss=s.kit.cross_entropy_loss())
    assert s.diagnose().ok
    s.inputs = np.clip(s.inputs * 60 + 128, 0, 255).round()
    assert "unnormalised_input" in [each.check for each in s.diagnose().findings]


def test_a_loss_that_reshapes_large_targets_does_not_broadcast(kit):
    s = Setup(kit)
    s.layers[2], s.labels, s.loss = kit.linear(16, 1), s.labels + 5.0, "l1"
    assert "broadcast" not in [each.check for each in s.diagnose().findings]
