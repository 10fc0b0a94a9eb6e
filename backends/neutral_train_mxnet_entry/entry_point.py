"""What is known about MXNet before importing it."""

import importlib.util
import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from neutral_train.backend.contracts import Backend, Framework
from neutral_train.backend.helpers import install_command, require
from neutral_train_mxnet_entry.optimizer_state import PORTABLE_KINDS, to_portable

NUMPY_FIX = 'MXNet needs NumPy 1: run `pip install "numpy<2"`.'
DISTUTILS_FIX = "MXNet needs distutils, which left Python in 3.12: run `pip install setuptools`."
_FIXES = {
    "needs NumPy 1": NUMPY_FIX,
    "distutils": DISTUTILS_FIX,
    "libquadmath": "Install the system's libquadmath (Debian: `apt-get install libquadmath0`).",
    "libgomp": "Install the system's OpenMP runtime (Debian: `apt-get install libgomp1`).",
    "libGL": (
        "OpenCV wants a display library: run `pip uninstall opencv-python`, then "
        '`pip install "opencv-python-headless<4.12"`.'
    ),
    "libarmpl": (
        "MXNet's Arm wheel needs Arm Performance Libraries, which it does not ship. Install "
        "them and add their folder to LD_LIBRARY_PATH, or use an x86-64 machine."
    ),
    "libcu": (
        "This CUDA build of MXNet cannot find its CUDA libraries. Install the CUDA version in "
        "the package's name, or replace it with `pip install mxnet==1.9.1`."
    ),
}


class MXNetFramework(Framework):
    name = "mxnet"
    title = "MXNet/Gluon"
    hyperparameter_dtype = "float32"
    weights_suffixes = (".params",)
    repaired_modules = ("mxnet", "gluoncv")

    def repair_imports(self) -> None:
        import neutral_train_mxnet  # noqa: F401

    def load(self) -> Backend:
        self.repair_imports()
        import mxnet  # noqa: F401  # First, because a callback on its import may call `load`.

        from neutral_train_mxnet.backend import MXNetBackend

        return MXNetBackend()

    def unsupported_reason(self) -> str | None:
        system, machine = platform.system(), platform.machine()
        has_wheel = system == "Linux" or (system, machine) == ("Darwin", "x86_64")
        if not has_wheel and not self.is_installed():
            where = "Apple silicon" if system == "Darwin" else system
            return f"MXNet has no build for {where}. Its exported models still convert to PyTorch."
        if sys.version_info < (3, 13):
            return None
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return f"MXNet does not support Python {version}: use Python 3.10, 3.11 or 3.12 for Gluon."

    def install_hint(self) -> str:
        return install_command("mxnet")

    def checks(self) -> dict[str, Callable[[], str]]:
        checks = {"MXNet": _check_backward}
        if importlib.util.find_spec("gluoncv") is not None:
            checks["GluonCV"] = _check_gluoncv
        return checks

    def zoo_model(self, name: str) -> Any:
        from neutral_train_mxnet.zoo import build

        return build(name)

    def saved_model(
        self, name: str, weights: str | None, outputs: Sequence[str] | None, needs_weights: bool
    ) -> Any:
        from neutral_train_mxnet_entry.symbol_file import find_symbol_file

        if (symbol_file := find_symbol_file(name)) is None:
            return None
        self.repair_imports()
        require("mxnet", "mxnet", "A symbol file")
        from neutral_train_mxnet.symbol_model import load

        return load(symbol_file, weights, outputs, needs_weights)

    def make_synchronous(self) -> str | None:
        was_set = os.environ.get("MXNET_ENGINE_TYPE") == "NaiveEngine"
        os.environ["MXNET_ENGINE_TYPE"] = "NaiveEngine"
        if not was_set and sys.modules.get("mxnet") is not None:
            return "MXNet is imported already, and chooses its engine only once."
        return None

    def portable_optimizer_state(
        self, state: Mapping[str, Any], rate: float
    ) -> tuple[str, dict[str, Any]]:
        kind, saved = state["kind"], state["parameters"]
        if kind not in PORTABLE_KINDS:
            return kind, saved
        slots = {name: to_portable(kind, name, own, rate) for name, own in saved.items()}
        return PORTABLE_KINDS[kind], slots

    def fix_for(self, error_text: str) -> str | None:
        return next((fix for sign, fix in _FIXES.items() if sign in error_text), None)


def _check_backward() -> str:
    import mxnet as mx

    layer = mx.gluon.nn.Conv2D(1, 3)
    layer.initialize()
    with mx.autograd.record():
        loss = layer(mx.nd.ones((1, 1, 4, 4))).sum()
    loss.backward()
    layer.weight.grad().asnumpy()
    threads = os.environ.get("OMP_NUM_THREADS")
    return f"{mx.__version__}, {threads} threads, {mx.context.num_gpus()} GPUs"


def _check_gluoncv() -> str:
    # GluonCV hides a failure to import either of these until much later.
    importlib.import_module("cv2")
    zoo = importlib.import_module("gluoncv.model_zoo")
    # No version: 0.10.5 calls itself 0.11.0, and the table above has the installed one.
    return f"with {len(zoo.get_model_list())} models in the zoo"
