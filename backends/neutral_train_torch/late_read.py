"""Numbers on their way from a device, which the host asks for once it has queued more work."""

import torch

DEVICE_TYPES = ("cuda",)  # On a CPU the numbers are there at once, and reading them costs less.


class LateRead:
    def __init__(self, numbers: torch.Tensor) -> None:
        self._on_host = numbers.to("cpu", non_blocking=True)  # Into pinned memory.
        stream = torch.cuda.current_stream(numbers.device) if numbers.is_cuda else None
        self._arrival = stream and stream.record_event()

    def wait(self) -> list[float]:
        """Work that was queued after the copy goes on meanwhile."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._on_host.tolist()
