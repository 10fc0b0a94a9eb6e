"""The two products of multi-head attention, on projections that lie in one tensor.

That has the shape (steps, batch, features). Each head's features are together: its
query, key and value for self-attention, else its key and value.
"""

import torch


def split_heads(x: torch.Tensor, heads: int, parts: int = 1) -> torch.Tensor:
    """From (steps, batch, features) to (parts, batch * heads, steps, head's width)."""
    return x.unflatten(2, (heads, parts, -1)).flatten(1, 2).permute(2, 1, 0, 3)


def merge_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    """From (batch * heads, steps, head's width) to (steps, batch, features)."""
    return x.transpose(0, 1).unflatten(1, (-1, heads)).flatten(2)
