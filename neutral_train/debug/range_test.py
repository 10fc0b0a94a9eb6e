"""The curve of a learning-rate range test: what it suggests, as text and as a picture."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.utils.files import StrPath, atomic_write, writing
from neutral_train.utils.imports import require

# A short climb stands higher rates than a whole run does. The figures are in docs/benchmarks.md.
_MARGIN = 4
_NUM_ROWS = 12
_BAR_WIDTH = 30


def has_diverged(losses: list[float]) -> bool:
    """Whether the last losses are far above the first. One bad batch is not enough."""
    if len(losses) < 10 or not math.isfinite(losses[-1]):
        return bool(losses) and not math.isfinite(losses[-1])
    first = losses[: min(10, len(losses) - 3)]
    start = np.median(first)
    return bool(min(losses[-3:]) > start + 2 * max(abs(start), np.ptp(first)))


@dataclass(repr=False)
class RangeTest:
    """What `find_lr` measured. Print it to read it.

    Attributes:
        rates: The rate of each update.
        losses: The loss before each update, not smoothed. The last may be NaN.
    """

    rates: list[float]
    losses: list[float]

    @property
    def _finite(self) -> NDArray[np.float64]:
        return np.array([loss for loss in self.losses if math.isfinite(loss)])

    @property
    def _reach(self) -> int:
        return max(1, round(len(self.rates) / 22))

    @property
    def _smoothed(self) -> NDArray[np.float64]:
        """A centred mean: one that trails would move the lowest point towards divergence."""
        losses, reach = self._finite, self._reach
        return np.array(
            [losses[max(0, n - reach) : n + reach + 1].mean() for n in range(len(losses))]
        )

    @property
    def _bottom(self) -> int | None:
        """Where the loss has done nearly all of its falling, if that is more than noise."""
        losses, smoothed = self._finite, self._smoothed
        early = losses[: max(3, len(losses) // 4)]
        fall = early.mean() - smoothed.min()
        noise = np.sqrt(np.mean(np.diff(early) ** 2) / 2 / (2 * self._reach + 1))
        if not fall > max(4 * noise, 0.02 * abs(early.mean())):
            return None
        return int(np.argmax(smoothed <= smoothed.min() + 0.05 * fall))

    @property
    def suggestion(self) -> float | None:
        """A quarter of the rate at which the loss stops falling. None if it never fell."""
        return None if (n := self._bottom) is None else float(f"{self.rates[n] / _MARGIN:.2g}")

    def _verdict(self) -> str:
        if (bottom := self._bottom) is None:
            return (
                "No suggestion: the loss hardly fell beyond its noise. Try more num_updates or "
                "another range. If the model is untrained, see what nt.debug.diagnose finds."
            )
        if bottom >= len(self.rates) - 1 - self._reach:
            reason = f"The loss was still falling at {self.rates[-1]:.2g}: try a higher max_lr."
        else:
            reason = f"The loss stops falling at {self.rates[bottom]:.2g}."
        return f"Suggested rate: {self.suggestion:g}. {reason}"

    def _limits(self) -> tuple[float, float]:
        """Of the losses to show. Those after divergence would flatten the rest."""
        smoothed = self._smoothed
        before = smoothed[: max(smoothed.argmin() + 1, len(smoothed) // 2)]
        span = np.ptp(before) or 1.0
        return before.min() - 0.25 * span, before.max() + 0.5 * span

    def __repr__(self) -> str:
        smoothed, (low, high) = self._smoothed, self._limits()
        lines = [self._verdict(), f"{'rate':>8}  {'loss':>9}"]
        for n in np.unique(np.linspace(0, len(smoothed) - 1, _NUM_ROWS).round().astype(int)):
            bar = "#" * round(_BAR_WIDTH * min(1, (smoothed[n] - low) / (high - low)))
            lines.append(f"{self.rates[n]:8.1e}  {smoothed[n]:9.3g}  {bar}")
        if has_diverged(self.losses):
            lines.append(f"It had diverged at {self.rates[-1]:.2g}, so the test ended there.")
        return "\n".join(lines)

    def plot(self, path: StrPath | None = None) -> Any:
        """Draw the loss against the rate, and return the matplotlib figure.

        Args:
            path: Where to save it. The suffix chooses the format, such as .png or .svg.
        """
        figures = require("matplotlib.figure", "plot", "plot")
        figure = figures.Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="loss")
        rates = self.rates[: len(self._finite)]
        axes.plot(rates, self._finite, color="C0", alpha=0.3, label="each update")
        axes.plot(rates, self._smoothed, color="C0", label="smoothed")
        if (rate := self.suggestion) is not None:
            axes.axvline(rate, color="C3", linestyle="--", label=f"suggestion: {rate:g}")
        axes.set_ylim(self._limits())
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left")
        if path is not None:
            with writing(path := Path(path)), atomic_write(path) as partial:
                figure.savefig(partial, format=path.suffix[1:] or "png", dpi=110)
        return figure
