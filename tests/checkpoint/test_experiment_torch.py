"""The places where PyTorch code keeps a setting. The record finds it in each."""

import pytest

import neutral_train as nt
from neutral_train.checkpoint import resume_rule
from support import kit_for

pytestmark = pytest.mark.needs("torch")


def build(style, value):
    import torch
    from torch import nn

    class Tempered(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("temperature", torch.tensor(value))

        def forward(self, x):
            return super().forward(x) / self.temperature

    class Focal:
        def __init__(self):
            self.alpha = torch.tensor([1, value])

        def __call__(self, output, target):
            self.alpha = self.alpha.to(output.device)
            return ((output - target) ** 2 * self.alpha).mean()

    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return -value * gradient

    model, loss, groups = nn.Sequential(nn.Linear(4, 2), nn.Dropout(0.5)), "mse", None
    if style == "buffer":
        model = Tempered()
    elif style == "moved to the device":
        loss = Focal()
    elif style == "autograd function":
        loss = lambda output, target: Reversal.apply(output).mean()  # noqa: E731
    elif style == "teacher":
        teacher = nn.Linear(2, 2, bias=False).requires_grad_(False)
        teacher.weight.fill_(value)
        loss = lambda output, target: ((output - teacher(target)) ** 2).mean()  # noqa: E731
    elif style in ("loss layer in a function", "loss object in a function"):
        criterion = nn.HuberLoss(delta=value) if "layer" in style else Focal()
        loss = lambda output, target: criterion(output, target)  # noqa: E731
    elif style == "scripted":
        if not hasattr(torch.jit, "script"):
            pytest.skip("This PyTorch has no TorchScript.")
        model = torch.jit.script(nn.Sequential(nn.Linear(4, 2), nn.Dropout(value)))
    elif style == "evaluation mode":
        model[1].train(value > 0.3)
    else:
        first, second = list(model.parameters())[:: 1 if value > 0.3 else -1]
        groups = [{"params": [first], "weight_decay": 0.1}, {"params": [second]}]
    optimizer = torch.optim.SGD(groups or model.parameters(), 0.1)
    return nt.Trainer(
        model, optimizer, None, kit_for("torch").batches(), max_epochs=1, loss_fn=loss
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "style",
    [
        "buffer",
        "moved to the device",
        "autograd function",
        "teacher",
        "loss layer in a function",
        "loss object in a function",
        "scripted",
        "evaluation mode",
        "groups",
    ],
)
def test_the_same_value_finds_its_run_and_another_trains_anew(style):
    for value, start in ((0.5, 0), (0.5, 3), (0.25, 0)):
        resume_rule._trained_here.clear()  # As in a new process.
        trainer = build(style, value)
        trainer.train()
        assert trainer.start_iter == start
