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
    params_file: str | _os.PathLike[str] | None = None,
    *,
    output: str | _typing.Sequence[str] | None = None,
    input_shapes: _typing.Sequence[_typing.Sequence[int]] | None = None,
    verify: bool = True,
) -> "torch.nn.Module":
    """Return a trainable module that computes what an exported MXNet model does.

    It needs no MXNet. Where that is installed the two are compared; where they are not, a warning
    says so. A loss head such as `SoftmaxOutput` gives logits in training and probabilities in
    evaluation, and a warning names the loss that matches it.

    Args:
        symbol_file: The `NAME-symbol.json` of an export or of a Module checkpoint.
        params_file: Its weights. By default the one file like `NAME-0000.params` beside it.
        output: The layer to end at, or a list of them. `neutral-train summary` lists their names.
        input_shapes: One shape for each input, to compare on. By default a usual one that fits.
        verify: False skips the comparison.

    Raises:
        ConversionError: An operator has no rule, or the result differs from MXNet's.

    Example::

        model = from_mxnet("old-symbol.json", "old-0000.params", input_shapes=[(2, 3, 32, 32)])
    """
    from neutral_train_convert.entry import convert_to_module

    return convert_to_module(symbol_file, params_file, output, input_shapes, verify)
