"""Lets MXNet 1.9 and GluonCV import today. Everything is patched in memory, nothing on disk."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from neutral_train.backend.helpers import around_import, cores_for_this_rank, when_imported
from neutral_train.errors import MissingDependencyError
from neutral_train_mxnet_entry import framework
from neutral_train_mxnet_entry.entry_point import DISTUTILS_FIX, NUMPY_FIX

_HAS_NUMPY_1 = np.__version__.startswith("1.")

is_profiling = os.environ.get("MXNET_PROFILER_AUTOSTART") == "1"


def install() -> None:
    if _HAS_NUMPY_1:
        # Removed in NumPy 1.24. MXNet, GluonCV and scripts of their day use them at call time.
        for builtin in (bool, int, float, complex, object, str):
            vars(np).setdefault(builtin.__name__, builtin)
    around_import("mxnet", _importing_mxnet)
    around_import("gluoncv", _importing_gluoncv)
    when_imported("mxnet.io", _let_iterators_be_made_again)
    when_imported("mxnet.profiler", _follow_the_profiler)
    when_imported("gluoncv.check", _hide_torch_from_gluoncv)


@contextmanager
def _importing_mxnet(module: ModuleType) -> Iterator[None]:
    if reason := framework.unsupported_reason():
        raise MissingDependencyError(reason)
    if not _HAS_NUMPY_1:
        raise MissingDependencyError(f"NumPy {np.__version__} is installed. {NUMPY_FIX}")
    if importlib.util.find_spec("distutils") is None:
        raise MissingDependencyError(DISTUTILS_FIX)
    # Without this, loading MXNet halves OpenMP's threads, for PyTorch too.
    if not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(cores_for_this_rank())
    _forget_failed_import("mxnet")
    yield


@contextmanager
def _importing_gluoncv(module: ModuleType) -> Iterator[None]:
    # GluonCV would swallow an ImportError from MXNet and come up empty.
    import mxnet  # noqa: F401
    from PIL import Image

    vars(Image).setdefault("ANTIALIAS", Image.Resampling.LANCZOS)
    _forget_failed_import("gluoncv")
    yield


def _forget_failed_import(package: str) -> None:
    """A failed import, say in a notebook, leaves submodules that a new attempt would trip over."""
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        del sys.modules[name]


def _hide_torch_from_gluoncv(check: ModuleType) -> None:
    """GluonCV refuses to load beside PyTorch 2, but is content to find no PyTorch."""

    def report_no_torch(*args: object, **kwargs: object) -> None:
        raise ImportError("GluonCV's PyTorch half needs PyTorch 1.")

    vars(check)["_require_pytorch_version"] = report_no_torch


def _let_iterators_be_made_again(io: ModuleType) -> None:
    """An iterator from C++ forgets its settings, and only a new one gives a whole pass."""

    def remembering(make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def make_and_remember(*args: Any, **settings: Any) -> Any:
            iterator = make(*args, **settings)
            iterator._made_by = functools.partial(make, **settings)
            return iterator

        return make_and_remember

    for name, member in list(vars(io).items()):
        if "_make_io_iterator.<locals>" in getattr(member, "__qualname__", ""):
            setattr(io, name, remembering(member))


def _follow_the_profiler(profiler: ModuleType) -> None:
    """MXNet has no call that tells whether its profiler is running."""
    set_state = profiler.set_state

    @functools.wraps(set_state)
    def set_and_remember(state: str = "stop", profile_process: str = "worker") -> None:
        global is_profiling
        set_state(state, profile_process)
        is_profiling = state == "run"

    vars(profiler)["set_state"] = set_and_remember
