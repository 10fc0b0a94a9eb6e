import torch
from torch import nn

from support.kit import BaseKit


class Module(nn.Module):
    def __init__(self, function, children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args):
        return self.function(self, *args)


class Kit(BaseKit):
    name = "torch"
    other_device = torch.device("meta")
    sequential = nn.Sequential
    tanh = nn.Tanh
    relu = nn.ReLU
    dropout = nn.Dropout
    sigmoid = nn.Sigmoid
    flatten = nn.Flatten
    embedding = nn.Embedding
    ops = torch

    def _filled(self, layer, seed, dtype):
        layer = layer.to(getattr(torch, dtype))
        for offset, parameter in enumerate(layer.parameters()):
            parameter.data = torch.tensor(self.initial(parameter.shape, seed + offset, dtype))
        return layer

    def linear(self, inputs, outputs, dtype="float32", seed=0, bias=True):
        return self._filled(nn.Linear(inputs, outputs, bias), seed, dtype)

    def conv(self, inputs, outputs, dtype="float32", seed=0):
        return self._filled(nn.Conv2d(inputs, outputs, 3), seed, dtype)

    def deconv(self, inputs, outputs, dtype="float32", seed=0):
        return self._filled(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), seed, dtype)

    def deferred_linear(self, outputs):
        return nn.LazyLinear(outputs)

    def batch_norm(self, features, dtype="float32"):
        return nn.BatchNorm1d(features, dtype=getattr(torch, dtype))

    def deferred_batch_norm(self):
        return nn.LazyBatchNorm1d()

    def num_gpus(self):
        return torch.cuda.device_count()

    def module(self, function, **children):
        return Module(function, children)

    def keyword_module(self):
        class Net(nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.layer = layer

            def forward(self, x, y):
                return ((self.layer(x) - y) ** 2).mean()

        return Net(self.linear(4, 2))

    def array(self, values):
        return torch.tensor(values)

    def is_array(self, value):
        return isinstance(value, torch.Tensor)

    def numpy(self, array):
        return array.detach().cpu().numpy().copy()

    def device_of(self, array):
        return array.device

    def is_training(self, model):
        return model.training

    def is_recording(self):
        return torch.is_grad_enabled()

    def uniform(self):
        return torch.rand(()).item()

    def weights(self, model):
        return {
            name: self.numpy(values)
            for name, values in model.state_dict().items()
            if "num_batches" not in name and not nn.parameter.is_lazy(values)
        }

    def gradients(self, model):
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    def native_sgd(self, model, lr, momentum=0.0, weight_decay=0.0):
        return torch.optim.SGD(model.parameters(), lr, momentum, weight_decay=weight_decay)

    def native_adam(self, model, lr):
        return torch.optim.Adam(model.parameters(), lr)

    def native_step_schedule(self, optimizer, step_size, gamma):
        return torch.optim.lr_scheduler.StepLR(optimizer, step_size, gamma)

    def set_rate(self, optimizer, rate):
        optimizer.param_groups[0]["lr"] = rate

    def native_loader(self, dataset, batch_size, **options):
        return torch.utils.data.DataLoader(dataset, batch_size, **options)

    def backward(self, compute):
        compute().backward()

    def softmax(self, array):
        return array.softmax(1)

    def pick(self, array, labels):
        return array[range(len(array)), labels]

    def cross_entropy_loss(self):
        return nn.CrossEntropyLoss()

    def log_likelihood_loss(self):
        return nn.NLLLoss()

    def compiled(self, model):
        return model

    def place(self, layer, device):
        layer.to(device)
