"""Small utilities for training scripts."""

import logging
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from neutral_train.backend.environment import collect_env
from neutral_train.backend.random_state import seed_python_and_numpy
from neutral_train.backend.registry import frameworks, get_backend
from neutral_train.utils import seeds
from neutral_train.utils.checks import check_int
from neutral_train.utils.files import StrPath
from neutral_train.utils.import_hooks import when_imported

__all__ = ["collect_env", "set_random_seed", "symlink", "verbose_print"]

_log = logging.getLogger("neutral_train")


def set_random_seed(seed: int | None = None, deterministic: bool = False) -> int:
    """Seed Python, NumPy and each framework, and return the seed.

    A framework that has not been imported yet is seeded when it is.

    Args:
        seed: None or a negative number picks one, and logs it.
        deterministic: Also ask for reproducible kernels, which may be slower.

    Example:
        >>> set_random_seed(0)  # doctest: +SKIP
        0
    """
    is_picked = seed is None or seed < 0
    if is_picked:
        seed = int.from_bytes(os.urandom(4), "little") >> 1
        _log.info("Using the random seed %d.", seed)
    chosen = check_int("seed", seed)
    seeds.was_set, seeds.chosen = True, {} if is_picked else {"set_random_seed's": chosen}
    seed_python_and_numpy(chosen)

    def seed_framework(module: ModuleType) -> None:
        arrays = get_backend(module.__name__).arrays
        arrays.seed(chosen)
        if deterministic:
            arrays.use_deterministic_kernels()

    for name in frameworks():
        when_imported(name, seed_framework)
    return chosen


def symlink(src: StrPath, dst: StrPath, overwrite: bool = True) -> None:
    """Make `dst` a link to `src`.

    Args:
        src: What the link points to. A relative path starts at the folder of `dst`.
        dst: The link.
        overwrite: Replace an existing `dst` in one step. Without it, that is a `FileExistsError`.
    """
    if not overwrite or not os.path.lexists(dst):
        os.symlink(src, dst)
        return
    temporary = f"{os.fspath(dst)}.{os.urandom(4).hex()}"
    os.symlink(src, temporary)
    try:
        os.replace(temporary, dst)
    except OSError:
        os.unlink(temporary)
        raise


def verbose_print(level: int = 0, prefix: str | None = None) -> Callable[..., None]:
    """Return a `print` that takes `l=0`, and shows nothing where `l < level`.

    Args:
        level: The least `l` that is shown.
        prefix: Printed before the values of each call.

    Example:
        >>> say = verbose_print(level=1, prefix="[train]")
        >>> say("hidden")
        >>> say("shown", l=1)
        [train] shown
    """

    def print_if_important(*values: object, l: int = 0, **options: Any) -> None:  # noqa: E741
        if l >= level:
            print(*(values if prefix is None else (prefix, *values)), **options)

    return print_if_important
