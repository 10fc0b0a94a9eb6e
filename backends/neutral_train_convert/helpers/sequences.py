"""Functions on padded sequences. A batch has one length for each of its sequences."""

import torch
from torch import nn
from torch.nn import functional as F


def sequence_mask(
    x: torch.Tensor, lengths: torch.Tensor, dim: int, value: float = 0
) -> torch.Tensor:
    """Fill the padding. Time is the axis `dim`, 0 or 1, and the batch is the other."""
    steps = torch.arange(x.shape[dim], device=x.device)
    is_padding = (steps[:, None] >= lengths.long()).transpose(0, dim)
    return x.masked_fill(is_padding.reshape(x.shape[:2] + (1,) * (x.ndim - 2)), value)


def sequence_last(x: torch.Tensor, lengths: torch.Tensor, dim: int) -> torch.Tensor:
    """Take each sequence's last step before its padding."""
    samples = torch.arange(lengths.shape[0], device=x.device)
    return x.transpose(0, dim)[lengths.long() - 1, samples]


def sequence_reverse(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Reverse the first axis, and leave the padding where it is."""
    steps = torch.arange(x.shape[0], device=x.device)[:, None]
    mirrored = lengths.long() - 1 - steps
    samples = torch.arange(x.shape[1], device=x.device)
    return x[torch.where(mirrored >= 0, mirrored, steps), samples]


def masked_softmax(x: torch.Tensor, lengths: torch.Tensor, dim: int) -> torch.Tensor:
    """Softmax over the start of each row. The rest of the row is 0."""
    x = x.movedim(dim, -1)
    steps = torch.arange(x.shape[-1], device=x.device)
    is_padding = steps >= lengths.long().reshape(*x.shape[:-1], 1)
    shares = x.masked_fill(is_padding, torch.finfo(x.dtype).min).softmax(-1)
    return shares.masked_fill(is_padding, 0).movedim(-1, dim)


def ctc_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    lengths: torch.Tensor | None = None,
    label_lengths: torch.Tensor | None = None,
    blank_is_last: bool = False,
) -> torch.Tensor:
    """One loss a sample, which is 0 if its labels cannot fit its steps.

    Labels are padded with 0, or with -1 if the blank is the last class.
    """
    steps, batch, classes = logits.shape
    labels = labels.long()
    if lengths is None:
        lengths = labels.new_full((batch,), steps)
    if label_lengths is None:
        label_lengths = (labels != (-1 if blank_is_last else 0)).cumprod(1).sum(1)
    return F.ctc_loss(
        logits.log_softmax(2),
        labels.clamp(min=0),
        lengths.long(),
        label_lengths.long(),
        blank=classes - 1 if blank_is_last else 0,
        reduction="none",
        zero_infinity=True,
    )


def foreach(
    step: nn.Module,
    sequences: list[torch.Tensor],
    states: list[torch.Tensor],
    *others: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """Run `step` along the first axis. Return its stacked outputs and last states."""
    outputs = []
    for items in zip(*(each.unbind() for each in sequences), strict=True):
        results = step(*items, *states, *others)
        count = len(results) - len(states)
        outputs.append(results[:count])
        states = results[count:]
    return *(torch.stack(each) for each in zip(*outputs, strict=True)), *states
