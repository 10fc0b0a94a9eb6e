"""Central differences of MXNet's outputs, for graphs whose backward pass cannot be trusted."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from neutral_train_convert.graph import Graph
from neutral_train_convert.helpers import checking

# Small ones cross fewest of the ReLUs' kinks, but some operators round to float32 inside.
STEPS = (1e-9, 1e-11, 1e-6, 1e-4)


def stops_gradients(graph: Graph) -> bool:
    return any(node.op in ("BlockGrad", "_contrib_box_decode") for node in graph.nodes)


def slopes(
    outputs_for: Callable[[Mapping[str, Any]], Sequence[Any]],
    leaves: Mapping[str, Any],
    weighting: Sequence[Any],
    step: float,
) -> dict[str, torch.Tensor]:
    """`outputs_for` takes other values for the `leaves`."""

    def outputs(number: int, distance: float) -> Sequence[Any]:
        moved = {name: torch.tensor(values, dtype=torch.float64) for name, values in leaves.items()}
        for part in map(checking.sample, moved.values()):
            part += distance * checking.direction(len(part), number)
        return outputs_for({name: tensor.numpy() for name, tensor in moved.items()})

    def slope(number: int) -> torch.Tensor:
        sides = zip(outputs(number, step), outputs(number, -step), weighting, strict=True)
        return torch.tensor(
            sum(((a - b) * w).sum() for a, b, w in sides if w is not None) / (2 * step)
        )

    return {f"slope/{number}": slope(number) for number in range(2)}
