"""Sharpness-aware minimisation, with the habits of published versions: the momentum lies in an
optimizer inside, the weights are changed through `.data`, and the closure looks optional."""

import torch


class SAM(torch.optim.Optimizer):
    def __init__(self, parameters, radius=0.05, **settings):
        super().__init__(parameters, settings)
        self.radius, self.inner = radius, torch.optim.SGD(self.param_groups, **settings)

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        before = [p.clone() for p in parameters]
        for parameter in parameters:
            parameter.data += self.radius * parameter.grad / norm
        with torch.enable_grad():
            closure()
        for parameter, values in zip(parameters, before, strict=True):
            parameter.data.copy_(values)
        self.inner.step()
