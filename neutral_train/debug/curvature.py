"""Curvature of the loss, from Hessian-vector products."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neutral_train.debug.model_probe import ModelProbe, tree_to_numpy
from neutral_train.debug.spectrum import MatVec, estimate_trace, top_eigenpairs
from neutral_train.engine.objective import TOTAL_LOSS, LossFunction
from neutral_train.errors import NonFiniteError, UsageError
from neutral_train.utils.checks import check_choice, check_int

_log = logging.getLogger("neutral_train")

# In float64 a step can be so short that it seldom crosses a ReLU's kink.
_STEP = 1e-7


class Curvature(NamedTuple):
    """The result of `hessian`.

    Attributes:
        eigenvalues: The Hessian's largest eigenvalues, in descending order.
        trace: The Hessian's trace.
        trace_error: The trace's standard error. 0 where it is exact.
    """

    eigenvalues: list[float]
    trace: float
    trace_error: float


def hessian(
    model: Any,
    batch: Any,
    loss_fn: LossFunction,
    top: int = 1,
    *,
    mode: str = "eval",
    trace_samples: int = 100,
    unpack_batch_dict: bool = False,
) -> Curvature:
    """Measure the Hessian of the loss with respect to the trainable weights, on one batch.

    It uses Hessian-vector products in float64, by finite differences where the framework has no
    second derivatives. The model does not change.

    Args:
        model: A model of either framework.
        batch: A batch as the Trainer takes it: `(inputs, *targets)` if there is a `loss_fn`.
        loss_fn: The name of a loss, a function `f(output, *targets)`, or None if the model returns
            its loss.
        top: How many of the largest eigenvalues to find.
        mode: "eval" or "train".
        trace_samples: How many random vectors estimate the trace. It is exact for a model with up
            to ten times that many trainable values.
        unpack_batch_dict: Pass a dict of inputs to the model as keyword arguments.

    Returns:
        The eigenvalues and the trace.

    Raises:
        NonFiniteError: The loss is NaN or infinite.

    Example:
        batch = np.random.randn(32, 4), np.random.randn(32, 1)
        curvature = nt.debug.hessian(nn.Linear(4, 1), batch, "mse")
        largest_stable_lr = 2 / curvature.eigenvalues[0]  # For plain SGD.
    """
    top, samples = check_int("top", top, 1), check_int("trace_samples", trace_samples, 2)
    training = check_choice("mode", mode, ("eval", "train")) == "train"
    probe = ModelProbe(model)

    def work() -> Curvature:
        placed, objective = (
            probe.place(tree_to_numpy(batch)),
            probe.objective(loss_fn, unpack_batch_dict),
        )

        def loss() -> Any:
            probe.seed(0)  # The same dropout each time.
            return objective.losses_in_present_mode(placed)[TOTAL_LOSS]

        with probe.inspector.mode(training, True):
            matvec, size = _hessian_matvec(probe, loss)
            if top > size:
                raise UsageError(f"top is {top}, but the model has {size} trainable weights.")
            values, has_converged, basis, products = top_eigenpairs(matvec, size, top)
            if not has_converged:
                _log.warning("The eigenvalues have not settled, so they may be too small.")
            return Curvature(values, *estimate_trace(matvec, basis, products, samples))

    return probe.run_on_copies(work, "float64", also=loss_fn)


def _hessian_matvec(probe: ModelProbe, loss: Callable[[], Any]) -> tuple[MatVec, int]:
    first = loss()  # Deferred weights exist from here on.
    if not np.isfinite(tree_to_numpy(first)).all():
        raise NonFiniteError("The loss is not finite. nt.debug.find_nonfinite tells why.")
    trainable = {name for name, each in probe.model.parameters().items() if each.is_trainable}
    weights = {name: values for name, values in probe.weights().items() if name in trainable}
    if not weights:
        raise UsageError("The model has no trainable weights, so its loss has no Hessian.")
    ends = np.cumsum([values.size for values in weights.values()])

    def flat(named: Mapping[str, Any]) -> NDArray[np.float64]:
        parts = [
            tree_to_numpy(named[n]) if n in named else np.zeros_like(w) for n, w in weights.items()
        ]
        return np.concatenate([part.ravel() for part in parts])

    def by_name(vector: NDArray[np.float64]) -> Any:
        parts = zip(weights.items(), np.split(vector, ends[:-1]), strict=True)
        return probe.place({name: part.reshape(values.shape) for (name, values), part in parts})

    if (exact := probe.inspector.hessian_product(first)) is not None:
        return lambda vector: flat(exact(by_name(vector))), int(ends[-1])
    centre, state = flat(weights), probe.model.state()

    def gradient_at(point: NDArray[np.float64]) -> NDArray[np.float64]:
        probe.arrays.assign([state[name] for name in weights], list(by_name(point).values()))
        return flat(probe.inspector.gradients(loss())[0])

    def by_differences(vector: NDArray[np.float64]) -> NDArray[np.float64]:
        step = _STEP / max(float(np.linalg.norm(vector)), 1e-300)
        change = gradient_at(centre + step * vector) - gradient_at(centre - step * vector)
        return change / (2 * step)

    return by_differences, int(ends[-1])
