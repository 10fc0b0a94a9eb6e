"""A description of the machine and its packages, for logs and bug reports."""

import os
import sys

import numpy as np

from neutral_train._version import __version__
from neutral_train.backend.registry import frameworks


def collect_env() -> str:
    """Return a table: platform, Python, NumPy, each framework, GPUs, TorchVision and OpenCV.

    Nothing is imported to find out, so this also works where a framework is broken.
    """
    import platform
    from importlib import metadata

    providers = metadata.packages_distributions()

    def version_of(module: str) -> str:
        if version := getattr(sys.modules.get(module), "__version__", None):
            return str(version)
        return metadata.version(providers[module][0]) if module in providers else "not installed"

    rows = {
        "Platform": f"{sys.platform} ({platform.platform()})",
        "Python": platform.python_version(),
        "neutral_train": __version__,
        "NumPy": np.__version__,
        **{framework.title: version_of(name) for name, framework in frameworks().items()},
        "CPU cores": str(os.cpu_count()),
        "GPUs": _gpus(),
        "GluonCV": version_of("gluoncv"),
        "TorchVision": version_of("torchvision"),
        "OpenCV": version_of("cv2"),
    }
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())


def _gpus() -> str:
    import subprocess

    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return "none found"
    return "; ".join(answer.stdout.strip().splitlines()) or "none found"
