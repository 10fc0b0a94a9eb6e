"""neutral_train's MXNet/Gluon backend.

After importing this package, plain `import mxnet` and `import gluoncv` work on today's Python.
It imports neither of them itself.
"""

import os as _os
import typing as _typing

from neutral_train_mxnet import compat
from neutral_train_mxnet_entry import framework

__all__ = ["framework", "load_symbol"]

compat.install()


def load_symbol(
    symbol_file: str | _os.PathLike[str],
    params_file: str | _os.PathLike[str] | None = None,
    output: str | _typing.Sequence[str] | None = None,
) -> _typing.Any:
    """Return a trainable Gluon block from a Module checkpoint or an export, of MXNet 0.8 or later.

    The block takes the graph's data, but no label that only a loss head took. A head such as
    `SoftmaxOutput` gives logits in training and probabilities in evaluation, and a warning names
    the loss that matches it. `lr_mult`, `wd_mult` and BatchNorm's statistics are kept.

    Args:
        symbol_file: `NAME-symbol.json`, or just `NAME`.
        params_file: Its weights. By default the one file like `NAME-0000.params` beside it.
        output: The layer to end at, or a list of them. `neutral-train summary` lists their names.

    Raises:
        UsageError: A file, a weight or the layer is missing. The message says which.

    Example::

        backbone = load_symbol("resnet-18-symbol.json", output="flatten0")
    """
    from neutral_train_mxnet.symbol_model import load

    return load(symbol_file, params_file, output)
