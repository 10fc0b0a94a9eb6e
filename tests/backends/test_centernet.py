"""GluonCV's real CenterNet: its kernels keep arrays in layouts that small layers never use."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import neutral_train as nt
from support import assert_same_bits, hook, kit_for, stop_after

pytestmark = [pytest.mark.needs("mxnet"), pytest.mark.filterwarnings("ignore:Parameter")]


def build(work_dir, **options):
    kit = kit_for("mxnet")
    from gluoncv.model_zoo import get_model

    nt.set_random_seed(0)
    net = get_model("center_net_resnet18_v1b_voc", pretrained_base=False)
    net.initialize()
    net.hybridize()
    images = np.random.rand(2, 3, 64, 64).astype("float32")

    def loss_fn(heads):
        return {"heatmap": heads[0].mean(), "size": heads[1].abs().mean()}

    options |= {"max_iters": 3, "checkpoint_period": 0, "loss_fn": loss_fn, "work_dir": work_dir}
    trainer = nt.Trainer(net, nt.optim.SGD(1e-3, 0.9), None, [(images,)], **options)
    trainer.register_hook(nt.EvalHook(1, lambda: {"boxes": net(kit.array(images))[2].shape[2]}))
    return trainer


def test_it_trains_evaluates_clips_and_resumes_to_the_bit():
    kit, norms = kit_for("mxnet"), []

    def measure(trainer):
        gradients = (kit.numpy(g).astype("float64") for g in kit.gradients(trainer.model).values())
        norms.append(np.sqrt(sum((gradient**2).sum() for gradient in gradients)))

    whole, first, second = (build(name, clip_grad_norm=0.1) for name in ("whole", "parts", "parts"))
    whole.register_hook(hook(after_backward=measure))
    first.register_hook(stop_after(1))
    for trainer in (whole, first, second):
        nt.set_random_seed(0)  # The deferred layers start alike.
        trainer.train()
    assert whole.metric_storage["boxes"].latest == 4
    assert second.metric_storage["grad_norm"].latest == pytest.approx(norms[-1], rel=1e-9)
    assert_same_bits(kit.weights(second.model), kit.weights(whole.model))
    saved = load_file("whole/checkpoints/iter_2.safetensors")
    for name, parameter in whole.model._collect_params_with_prefix().items():
        np.testing.assert_array_equal(saved[f"model/{name}"], parameter.data().asnumpy())


@pytest.mark.slow
def test_it_trains_in_mixed_precision():
    full, mixed = build("full"), build("mixed", enable_amp=True)
    for trainer in (full, mixed):
        nt.set_random_seed(0)
        trainer.train()
    losses = [trainer.metric_storage["total_loss"].global_avg for trainer in (full, mixed)]
    assert 0 < abs(losses[1] / losses[0] - 1) < 0.05
