"""The arithmetic of convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from neutral_train.errors import UsageError
from neutral_train.utils.checks import check_bool, check_int

Lengths = int | Sequence[int]


def output_size(
    size: Lengths,
    kernel: Lengths,
    stride: Lengths = 1,
    padding: Lengths = 0,
    dilation: Lengths = 1,
    ceil_mode: bool = False,
    *,
    keep_padding_window: bool = False,
) -> Any:
    """Compute the output length of a convolution or a pooling::

        floor((size + 2 * padding - dilation * (kernel - 1) - 1) / stride) + 1

    Each length is a number, or a tuple with one for each spatial axis.

    Args:
        size: The input's length.
        kernel: The kernel's length.
        stride: The step between windows.
        padding: The padding on each side.
        dilation: The step between the kernel's elements.
        ceil_mode: Round up, but drop a last window that would start in the padding, as PyTorch
            does.
        keep_padding_window: With `ceil_mode`, keep that window, as MXNet does.

    Returns:
        The length, or a tuple of lengths if any argument is a tuple.

    Raises:
        UsageError: The kernel does not fit the padded input.

    Example:
        >>> output_size(224, 7, stride=2, padding=3), output_size((32, 48), 3, 2)
        (112, (15, 23))
    """
    given = {
        "size": size,
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }
    counts = {len(value) for value in given.values() if isinstance(value, (list, tuple))}
    if len(counts) > 1:
        raise UsageError(f"output_size needs tuples of one length, but got {given}.")
    rounds_up = check_bool("ceil_mode", ceil_mode)
    keeps_window = check_bool("keep_padding_window", keep_padding_window)
    lengths = []
    for axis in range(max(counts, default=1)):
        values = [
            check_int(name, v[axis] if isinstance(v, (list, tuple)) else v, int(name != "padding"))
            for name, v in given.items()
        ]
        lengths.append(_along_one_axis(values, rounds_up, keeps_window))
    return tuple(lengths) if counts else lengths[0]


def _along_one_axis(values: list[int], rounds_up: bool, keeps_window: bool) -> int:
    size, kernel, stride, padding, dilation = values
    span = dilation * (kernel - 1) + 1
    length = (size + 2 * padding - span + (stride - 1) * rounds_up) // stride + 1
    if rounds_up and not keeps_window and (length - 1) * stride >= size + padding:
        length -= 1
    if length < 1:
        raise UsageError(
            f"A kernel that spans {span} does not fit a length of {size} with padding {padding}. "
            "Use a larger input or more padding."
        )
    return length
