"""Trains a Gluon block through PyTorch: `nt.Trainer(net, ..., backend="torch")`.

To the core it is MXNet's backend with PyTorch's arrays. So its checkpoints are Gluon's own.
"""
