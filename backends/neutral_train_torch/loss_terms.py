"""What autograd's graph says about a loss."""

from typing import Any

import torch

from neutral_train.backend.helpers import leaves


def _nodes_behind(losses: object) -> set[Any]:
    nodes, seen = [getattr(loss, "grad_fn", None) for loss in leaves(losses)], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return seen


def leaves_behind(loss: torch.Tensor) -> set[torch.Tensor]:
    return {node.variable for node in _nodes_behind(loss) if hasattr(node, "variable")}


def has_nested_backward(losses: object) -> bool:
    """Reentrant checkpointing hides its parameters from all but a plain backward."""
    return any("CheckpointFunction" in type(node).__name__ for node in _nodes_behind(losses))


def is_further_term(term: torch.Tensor, loss: torch.Tensor) -> bool:
    return term.grad_fn is not None and term.grad_fn not in _nodes_behind(loss)
