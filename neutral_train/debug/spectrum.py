"""Eigenvalues and trace of a symmetric matrix that is known only by its products."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float64]  # One, or one in each row.
MatVec = Callable[[Vectors], Vectors]

_TOLERANCE = 1e-4  # Of a residual, against the largest eigenvalue's magnitude.
_MAX_ROUNDS = 200


def top_eigenpairs(
    matvec: MatVec, size: int, top: int
) -> tuple[list[float], bool, Vectors, Vectors]:
    """Return the largest eigenvalues, whether they settled, the basis used and its products.

    Block Lanczos with restarts. A block of `top` vectors finds a repeated eigenvalue each time.
    """
    basis, products = np.empty((0, size)), np.empty((0, size))
    candidates = np.random.RandomState(0).standard_normal((top, size))
    for _ in range(_MAX_ROUNDS):
        for candidate in candidates:
            vector = candidate / np.linalg.norm(candidate)
            for _ in range(2):  # Once is not enough to stay orthogonal.
                vector = vector - basis @ vector @ basis
            if (length := np.linalg.norm(vector)) > 1e-8:
                basis = np.vstack([basis, vector / length])
                products = np.vstack([products, matvec(basis[-1])])
        projected = basis @ products.T
        values, rotation = np.linalg.eigh((projected + projected.T) / 2)
        values, rotation = values[::-1], rotation.T[::-1]
        residuals = rotation[:top] @ products - values[:top, None] * (rotation[:top] @ basis)
        is_unsettled = np.linalg.norm(residuals, axis=1) > _TOLERANCE * np.abs(values).max()
        candidates = residuals[is_unsettled]
        if not len(candidates) or len(basis) == size:
            return values[:top].tolist(), True, basis, products
        if len(basis) > 2 * (keep := 2 * top + 4):
            basis, products = rotation[:keep] @ basis, rotation[:keep] @ products
    return values[:top].tolist(), False, basis, products


def estimate_trace(
    matvec: MatVec, basis: Vectors, products: Vectors, samples: int
) -> tuple[float, float]:
    """Return the trace and its standard error. Only the part outside `basis` is sampled."""
    size = basis.shape[1]
    if size <= 10 * samples:
        return float(sum(matvec(np.eye(1, size, n)[0])[n] for n in range(size))), 0.0
    generator, draws = np.random.RandomState(1), []
    for _ in range(samples):
        vector = generator.choice([-1.0, 1.0], size)
        vector -= basis @ vector @ basis
        draws.append(vector @ matvec(vector))
    known = np.einsum("ij,ij", basis, products)
    return float(known + np.mean(draws)), float(np.std(draws, ddof=1) / np.sqrt(samples))
