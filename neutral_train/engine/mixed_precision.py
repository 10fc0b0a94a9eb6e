"""The choice of precision, and the loss-scale policy that every backend shares."""

import logging
from typing import Any

from neutral_train.backend.contracts import Backend, Model, Precision
from neutral_train.utils.checks import BadArgument, check_bool, check_choice

_log = logging.getLogger("neutral_train")

_FIRST_SCALE = 2.0**16
_LARGEST_SCALE = 2.0**24
_UPDATES_BEFORE_GROWTH = 2000


def precision_for(backend: Backend, model: Model, enable_amp: bool, amp_dtype: Any) -> Precision:
    low_type = "auto"
    if amp_dtype is not None:  # A framework's own type prints as its name, after a module's.
        name = str(getattr(amp_dtype, "__name__", amp_dtype)).rpartition(".")[2]
        low_type = check_choice("amp_dtype", name, ("float16", "bfloat16"))
    if not check_bool("enable_amp", enable_amp):
        if amp_dtype is not None:
            _log.warning("amp_dtype has no effect without enable_amp=True.")
        return backend.precision(model, None)
    if model.float_type != "float32":
        message = f"enable_amp needs a float32 model, not a {model.float_type} one."
        raise BadArgument(message, "enable_amp")
    return backend.precision(model, low_type)


class LossScale:
    """Keeps small float16 gradients from vanishing. Always a power of two, so it costs no bits."""

    def __init__(self) -> None:
        self.value = _FIRST_SCALE
        self._num_good = 0

    def note_success(self) -> None:
        self._num_good += 1
        if self._num_good == _UPDATES_BEFORE_GROWTH:
            self.value, self._num_good = min(2 * self.value, _LARGEST_SCALE), 0

    def lower(self) -> None:
        self.value, self._num_good = self.value / 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "num_good": self._num_good}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._num_good = state["value"], state["num_good"]
