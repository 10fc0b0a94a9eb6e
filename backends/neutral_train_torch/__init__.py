"""neutral_train's PyTorch backend. Importing this package does not import PyTorch."""

from neutral_train_torch._framework import TorchFramework as _TorchFramework

__all__ = ["framework"]

framework = _TorchFramework()
