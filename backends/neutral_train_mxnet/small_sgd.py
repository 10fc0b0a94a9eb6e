"""SGD in NumPy, for a model whose whole update costs less than MXNet's operator calls."""

import functools
import math

import numpy as np
from mxnet import nd

from neutral_train import optim
from neutral_train_mxnet.fused import Kind
from neutral_train_mxnet.host_views import HostViews, is_on_host
from neutral_train_mxnet.rules import Rule, Update

_MOST_ELEMENTS = 300_000  # Beyond this, MXNet's threads can be of more use.


class SmallSGD:
    """Follows `general_rule` where the arrays are large, not on the host or in half precision."""

    def __init__(self, general_rule: Rule) -> None:
        self._general_rule = general_rule
        self._views = HostViews(writable=True)

    def __call__(self, spec: optim.SGD, updates: list[Update]) -> None:
        kinds = tuple([update.kind for update in updates])
        if not (_is_small(kinds) and is_on_host(updates[0].weight)):
            self._general_rule(spec, updates)
            return
        count, momentum = len(updates), spec.momentum
        arrays = [u.weight for u in updates] + [u.gradient for u in updates]
        arrays += [u.slot("momentum_buffer") for u in updates if momentum]
        nd.waitall()  # Waiting to write would queue a task for each array.
        views = [view.now() for view in self._views.of(arrays)]
        with np.errstate(all="ignore"):  # The next step's guard reports an overflow.
            for index, update in enumerate(updates):
                weight, gradient = views[index], views[count + index]
                if update.weight_decay:
                    gradient += update.weight_decay * weight
                direction = gradient
                if momentum:
                    direction = views[2 * count + index]
                    direction *= momentum
                    direction += gradient
                    if spec.nesterov:
                        direction = gradient + momentum * direction
                weight -= update.lr * direction


@functools.lru_cache(maxsize=32)
def _is_small(kinds: tuple[Kind, ...]) -> bool:
    are_wide = all(np.dtype(dtype).name in ("float32", "float64") for _, dtype in kinds)
    return are_wide and 0 < sum(math.prod(shape) for shape, _ in kinds) <= _MOST_ELEMENTS
