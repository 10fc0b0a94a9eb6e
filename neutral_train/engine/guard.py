"""Decides, before each update, whether it may be made."""

import logging
import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from neutral_train.backend.contracts import Reading
from neutral_train.engine.mixed_precision import LossScale
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.engine.window import Turn
from neutral_train.errors import NonFiniteError
from neutral_train.utils.checks import check_choice, listing, non_finite

_log = logging.getLogger("neutral_train")

MOST_SKIPS_IN_A_ROW = 25
_MOST_WARNINGS = 10


class Cause(Enum):
    NO_LABELS = auto()
    GRADIENTS = auto()  # They alone, so a loss scale may be to blame.
    VALUES = auto()


class Fault(NamedTuple):
    """Why an update is not made."""

    cause: Cause
    text: str
    iteration: int | None = None  # Of the batch, if that is not the update's own.


def find_fault(turns: Sequence[Turn], reading: Reading) -> Fault | None:
    weight = 0.0
    for turn in turns:
        if turn.fault:
            return Fault(Cause.VALUES, turn.fault, turn.iteration)
        weight += turn.weight
    if not weight:
        return Fault(Cause.NO_LABELS, "the update has no label that counts")
    if (text := _fault_in_reading(reading)) is None:
        return None
    return Fault(Cause.VALUES if reading.bad_watched else Cause.GRADIENTS, text)


def fault_in_losses(losses: Mapping[str, float]) -> str | None:
    if math.isfinite(losses.get(TOTAL_LOSS, 0.0)):
        return None
    terms = [name for name in non_finite(losses, losses.values()) if name != TOTAL_LOSS]
    if not terms:
        return f"{TOTAL_LOSS} is {losses[TOTAL_LOSS]}"
    return " and ".join(f"the loss term {name!r} is {losses[name]}" for name in terms)


def _fault_in_reading(reading: Reading) -> str | None:
    faults = []
    if reading.bad_gradients:
        faults.append(f"the gradient of {listing(reading.bad_gradients)} is not finite")
    if reading.bad_watched:
        faults.append(f"{listing(reading.bad_watched)} is not finite")
    if not faults and not math.isfinite(reading.norm):
        faults.append("the norm of the gradients is not finite")
    return " and ".join(faults) or None


class Guard:
    def __init__(self, on_nonfinite: str, low_type: str | None) -> None:
        self.skips = check_choice("on_nonfinite", on_nonfinite, ("raise", "skip")) == "skip"
        # bfloat16 has float32's range, and needs no scale.
        self.loss_scale = LossScale() if low_type == "float16" else None
        self.num_skipped = 0
        self._num_in_a_row = 0
        self._num_warnings = 0
        self.forget_window()

    @property
    def scale(self) -> float:
        """What the loss is multiplied by."""
        return 1.0 if self.loss_scale is None else self.loss_scale.value

    def check_part(self, fault: str | None, iteration: int) -> None:
        """A batch inside a window need not wait for the update to raise."""
        if fault and not self.skips:
            raise _error(fault, iteration)

    def reject(self, fault: Fault, iteration: int) -> None:
        """Count an update as skipped, or raise NonFiniteError."""
        if fault.cause is Cause.GRADIENTS and self.scale > 1:
            self._has_overflowed = True
        else:
            if fault.cause is not Cause.NO_LABELS:
                self.check_part(
                    fault.text, iteration if fault.iteration is None else fault.iteration
                )
            self._count_skip(fault.text, iteration)
        self.num_skipped += 1

    def end_window(self) -> None:
        """The scale changes only here, as several optimizers may hold gradients that carry it."""
        if self._has_skipped:
            self._num_in_a_row += 1
        if self.loss_scale is not None and self._has_overflowed:
            self.loss_scale.lower()
        elif not self._has_skipped:
            self._num_in_a_row = 0
            if self.loss_scale is not None:
                self.loss_scale.note_success()
        self.forget_window()

    def forget_window(self) -> None:
        self._has_skipped = self._has_overflowed = False

    def _count_skip(self, fault: str, iteration: int) -> None:
        self._has_skipped = True
        if self._num_in_a_row + 1 >= MOST_SKIPS_IN_A_ROW:
            self._num_in_a_row = 0
            raise NonFiniteError(
                f"At iteration {iteration}, {fault}. That makes {MOST_SKIPS_IN_A_ROW} skipped "
                "updates in a row, so skipping will not help. Check the data, the weights and "
                "the learning rate."
            )
        self._num_warnings += 1
        if self._num_warnings <= _MOST_WARNINGS:
            last = self._num_warnings == _MOST_WARNINGS
            rest = " Further skips show only in the metric skipped_updates." if last else ""
            _log.warning("At iteration %d, %s. The update is skipped.%s", iteration, fault, rest)

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scale": self.loss_scale and self.loss_scale.state_dict(),
            "num_skipped": self.num_skipped,
            "num_skipped_in_a_row": self._num_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.num_skipped, self._num_in_a_row = state["num_skipped"], state["num_skipped_in_a_row"]
        if self.loss_scale is not None and state["loss_scale"] is not None:
            self.loss_scale.load_state_dict(state["loss_scale"])


def _error(fault: str, iteration: int) -> NonFiniteError:
    return NonFiniteError(
        f"At iteration {iteration}, {fault}. The weights and statistics are those of the last good "
        "update. Check this batch, lower the learning rate or clip the gradients; or pass "
        "on_nonfinite='skip'."
    )
