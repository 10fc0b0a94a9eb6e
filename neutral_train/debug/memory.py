"""Tells live arrays, a framework's reserve and the whole process apart."""

import gc
from dataclasses import dataclass
from typing import NamedTuple

from neutral_train.backend.registry import imported_backends
from neutral_train.utils import process_memory
from neutral_train.utils.text import bytes_text, table


class DeviceMemory(NamedTuple):
    backend: str
    device: str
    allocated: int  # Bytes in live arrays.
    reserved: int | None  # Bytes taken from the device, free or not. None on the CPU.


@dataclass(repr=False)
class MemoryReport:
    """The result of `memory_report`, in bytes. It prints as a table.

    Attributes:
        devices: For each `backend` and `device`, the memory that is `allocated` to live tensors,
            and that which the framework has `reserved` from the device (None on the CPU).
        process: The process's resident memory, libraries and NumPy's arrays included. None if the
            system does not say.
        peak_process: The most that the process has held, or None likewise.
    """

    devices: list[DeviceMemory]
    process: int | None
    peak_process: int | None

    def __repr__(self) -> str:
        def size(count: int | None) -> str:
            return "-" if count is None else bytes_text(count)

        rows = [
            (f"{d.backend} {d.device}", size(d.allocated), size(d.reserved)) for d in self.devices
        ]
        text = table([("", "Allocated", "Reserved"), *rows], right=(1, 2))
        now, peak = size(self.process), size(self.peak_process)
        return f"{text}\nThe process holds {now}, and has held {peak}."


def memory_report() -> MemoryReport:
    """Collect garbage, then measure the memory in use.

    Returns:
        Each imported framework's memory on each device, and the process's.
    """
    gc.collect()
    devices = [
        DeviceMemory(backend.name, device, *counts)
        for backend in imported_backends()
        for device, counts in backend.arrays.memory_in_use().items()
    ]
    now, peak = process_memory.resident(), process_memory.peak()
    return MemoryReport(devices, now, peak and max(peak, now or 0))
