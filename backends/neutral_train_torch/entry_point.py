"""What is known about PyTorch before importing it."""

import os
import platform
import sys
from collections.abc import Callable

from neutral_train.backend.contracts import Backend, Framework
from neutral_train.backend.helpers import install_command
from neutral_train_torch.connector import TorchConnector


class TorchFramework(Framework):
    name = "torch"
    title = "PyTorch"
    weights_suffixes = (".pth", ".pt")

    def load(self) -> Backend:
        import torch  # noqa: F401  # First, because a callback on its import may call `load`.

        from neutral_train_torch.backend import TorchBackend

        return TorchBackend()

    def unsupported_reason(self) -> str | None:
        if (platform.system(), platform.machine()) != ("Darwin", "x86_64") or self.is_installed():
            return None
        return "PyTorch has no recent build for Macs with an Intel processor."

    def install_hint(self) -> str:
        return install_command("torch")

    def checks(self) -> dict[str, Callable[[], str]]:
        return {"PyTorch": _check_backward}

    def make_synchronous(self) -> str | None:
        was_set = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        torch = sys.modules.get("torch")
        if not was_set and torch is not None and torch.cuda.is_initialized():
            return "CUDA has started already, and reads CUDA_LAUNCH_BLOCKING only then."
        return None

    def connector(self) -> TorchConnector:
        return TorchConnector()

    def fix_for(self, error_text: str) -> str | None:
        if "_ARRAY_API" in error_text or "Numpy is not available" in error_text:
            return "This PyTorch predates NumPy 2: run `pip install --upgrade torch`."
        if any(name in error_text for name in ("libcu", "libnccl", "libnv")):
            return (
                "This CUDA build cannot find its libraries: run "
                "`pip install --force-reinstall torch`, or install a CPU build."
            )
        return None


def _check_backward() -> str:
    import torch

    layer = torch.nn.Conv2d(1, 1, 3)
    loss = layer(torch.ones(1, 1, 4, 4)).sum()
    loss.backward()
    loss.detach().numpy()
    threads, gpus = torch.get_num_threads(), torch.cuda.device_count()
    return f"{torch.__version__}, {threads} threads, {gpus} GPUs"
