"""torch.distributed, as far as it can be known without importing PyTorch."""

import importlib.util
import sys

from neutral_train.backend.contracts import Connector, Launch, Transport
from neutral_train.backend.helpers import free_port, require


class TorchConnector(Connector):
    name = "torch"

    def is_installed(self) -> bool:
        return importlib.util.find_spec("torch") is not None

    def joined(self) -> tuple[int, int] | None:
        dist = sys.modules.get("torch.distributed")
        if dist is None or not hasattr(dist, "is_initialized") or not dist.is_initialized():
            return None
        return dist.get_rank(), dist.get_world_size()

    def connect(self, launch: Launch, timeout: float, any_port: bool) -> Transport:
        require("torch.distributed", "torch", "Connecting the ranks")
        from neutral_train_torch.transport import TorchTransport

        return TorchTransport(launch, timeout, any_port)

    def launcher(self, num_processes: int, module: str) -> list[str]:
        return [
            *(sys.executable, "-m", "torch.distributed.run"),
            f"--nproc-per-node={num_processes}",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
            *("--module", "--", module),  # Or torchrun would take our options for its own.
        ]
