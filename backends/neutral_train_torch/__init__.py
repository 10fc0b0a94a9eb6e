"""neutral_train's PyTorch backend. Importing this package does not import PyTorch."""

import os as _os
import typing as _typing

from neutral_train_torch.entry_point import TorchFramework as _TorchFramework

if _typing.TYPE_CHECKING:
    import torch

__all__ = ["framework", "from_mxnet"]

framework = _TorchFramework()


def from_mxnet(
    symbol_file: str | _os.PathLike[str],
    params_file: str | _os.PathLike[str],
    *,
    input_shapes: _typing.Sequence[_typing.Sequence[int]] | None = None,
    verify: bool = True,
) -> "torch.nn.Module":
    """Return a trainable module that computes what an exported MXNet model does.

    It needs no MXNet. Where that is installed the two are compared, on inputs of `input_shapes` or
    of a usual shape that fits; where they are not compared, a warning says so.
    """
    from neutral_train_convert.entry import convert_to_module

    return convert_to_module(symbol_file, params_file, input_shapes, verify)
