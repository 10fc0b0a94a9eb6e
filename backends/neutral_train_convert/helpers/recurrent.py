"""What PyTorch's recurrent layers do not do by themselves."""

import torch
from torch import nn


class PackedRNN(nn.Module):
    """A recurrent layer that is given its weights in one vector, as cuDNN holds them.

    `mode` is "lstm", "gru", "rnn_tanh" or "rnn_relu".
    """

    def __init__(
        self,
        mode: str,
        hidden_size: int,
        num_layers: int = 1,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        super().__init__()
        self.mode, self.hidden_size, self.proj_size = mode, hidden_size, proj_size
        self.num_layers, self.bidirectional = num_layers, bidirectional
        self.dropout = float(dropout)

    def forward(
        self,
        x: torch.Tensor | nn.utils.rnn.PackedSequence,
        states: tuple[torch.Tensor, ...],
        weights: torch.Tensor,
    ) -> tuple[torch.Tensor | nn.utils.rnn.PackedSequence, tuple[torch.Tensor, ...]]:
        run, own = getattr(torch, self.mode), slice(2) if self.mode == "lstm" else 0
        settings = self.num_layers, self.dropout, self.training, self.bidirectional
        if isinstance(x, torch.Tensor):
            parts = self._unpacked(weights, x.shape[-1])
            y, *last = run(x, states[own], parts, True, *settings, False)
            return y, tuple(last)
        parts = self._unpacked(weights, x.data.shape[-1])
        states = tuple(each[:, x.sorted_indices] for each in states)
        y, *last = run(x.data, x.batch_sizes, states[own], parts, True, *settings)
        return x._replace(data=y), tuple(each[:, x.unsorted_indices] for each in last)

    def _unpacked(self, weights: torch.Tensor, input_size: int) -> list[torch.Tensor]:
        """The vector holds every cell's matrices, and then every cell's two biases."""
        gates = {"lstm": 4, "gru": 3}.get(self.mode, 1) * self.hidden_size
        width, directions = self.proj_size or self.hidden_size, 1 + self.bidirectional
        cells = self.num_layers * directions
        biases = weights[-2 * cells * gates :].view(cells, 2, gates)
        parts, start = [], 0
        for cell in range(cells):
            inputs = input_size if cell < directions else width * directions
            shapes = [(gates, inputs), (gates, width)]
            shapes += [(width, self.hidden_size)] * (self.proj_size > 0)
            matrices = []
            for rows, columns in shapes:
                end = start + rows * columns
                matrices.append(weights[start:end].view(rows, columns))
                start = end
            parts += [*matrices[:2], *biases[cell].unbind(), *matrices[2:]]
        if start + biases.numel() != weights.numel():
            raise ValueError(f"The weights are not for {input_size} input features.")
        return parts


def run_to_lengths(
    rnn: nn.Module, lengths: torch.Tensor, x: torch.Tensor, *others: object
) -> tuple[torch.Tensor, object]:
    """Stop each sequence at its length. Its later outputs are 0."""
    lengths = lengths.long().cpu()
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, state = rnn(packed, *others)
    return nn.utils.rnn.pad_packed_sequence(y, total_length=x.shape[0])[0], state
