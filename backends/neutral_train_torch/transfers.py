"""Copies to and from a GPU for which neither side waits."""

from functools import cache

import torch

DEVICE_TYPES = ("cuda",)  # A CPU has no queue of work, and these would only cost time there.


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only a copy from pinned memory, on a stream of its own, runs while the GPU computes."""
    if not tensor.is_pinned():
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        sent = tensor.to(device, non_blocking=True)
    computing.wait_stream(copying)
    sent.record_stream(computing)  # Or its memory could go to the next batch while it is in use.
    return sent


class LateRead:
    """Numbers on their way to the host, which asks for them once it has queued more work."""

    def __init__(self, numbers: torch.Tensor) -> None:
        self._on_host = numbers.to("cpu", non_blocking=True)  # Into pinned memory.
        stream = torch.cuda.current_stream(numbers.device) if numbers.is_cuda else None
        self._arrival = stream and stream.record_event()

    def wait(self) -> list[float]:
        """Work that was queued after the copy goes on meanwhile."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._on_host.tolist()
