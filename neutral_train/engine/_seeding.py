"""The random numbers of a run."""

from neutral_train._random_state import seed_python_and_numpy
from neutral_train.backend.registry import imported_backends


def seed_run(seed: int) -> None:
    seed_python_and_numpy(seed)
    for backend in imported_backends():
        backend.arrays.seed(seed)
