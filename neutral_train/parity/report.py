"""What a comparison found."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from neutral_train.errors import UsageError
from neutral_train.utils.files import StrPath, write_text, writing
from neutral_train.utils.text import printable, table

STAGES = ("structure", "settings", "weights", "forward", "compiled", "loss", "gradients", "updates")
STAGE_HEADINGS = ("Stage", "Result", "Error", "Allowed", "Worst in a")
OUTPUT = "(output)"
_VERSION = 1


@dataclass(frozen=True)
class Divergence:
    """A place where two models differ.

    Attributes:
        a: The layer's path in the first model, "(output)" or "(loss)". None if it lacks the layer.
        b: The same for the second model.
        stage: "structure", "settings", "weights", "forward", "compiled", "loss", "gradients" or
            "updates".
        error: The largest difference over the largest magnitude. Infinite if shapes differ.
        cause: The likely cause, in words.
        mode: "eval" or "train", where it was found in a forward pass. Else None.
    """

    a: str | None
    b: str | None
    stage: str
    error: float
    cause: str
    mode: str | None = None


@dataclass(frozen=True)
class Measurement:
    """One error that a comparison measured, whether it is too large or not.

    Attributes:
        stage: "forward", "loss", "gradients" or "updates".
        series: The forward pass, such as "eval, random weights". Empty in the other stages.
        a: The layer's path in the first model, "(output)" or "(loss)".
        b: The same for the second model.
        error: The largest difference over the largest magnitude.
        tolerance: The largest error that is allowed.
    """

    stage: str
    series: str
    a: str
    b: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        """Whether the error is within the tolerance."""
        return self.error <= self.tolerance


@dataclass(repr=False)
class Report:
    """The result of `compare`. It is true if the models agree, and prints as a table.

    Attributes:
        a: The first model's framework and class.
        b: The same for the second model.
        divergences: Where they differ, in the order of the stages.
        measurements: Every error that was measured.
        passed: The stages that found no difference.
        known: Differences that come from the frameworks themselves, and do not count against `ok`.
        notes: Remarks on how the comparison was made.
    """

    a: str
    b: str
    divergences: list[Divergence] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there is no divergence."""
        return not self.divergences

    def __bool__(self) -> bool:
        return self.ok

    @property
    def first_divergence(self) -> Divergence | None:
        """The divergence to fix first, or None."""
        return next(iter(self.divergences), None)

    def _stage_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for stage in STAGES:
            failed = [each for each in self.divergences if each.stage == stage]
            measured = [each for each in self.measurements if each.stage == stage]
            if not (failed or measured or stage in self.passed):
                continue
            for series in dict.fromkeys([each.series for each in measured] or [""]):
                own = [each for each in measured if each.series == series]
                worst = max(own, key=lambda each: each.error / each.tolerance, default=None)
                differs = stage not in self.passed and (worst is None or not worst.ok)
                figures = ("", "", "")
                if worst:
                    figures = (f"{worst.error:.1e}", f"{worst.tolerance:.0e}", worst.a)
                label = f"{stage}: {series}" if series else stage
                rows.append((label, "DIFFERS" if differs else "same", *figures))
        return rows

    def _verdict(self) -> list[str]:
        if (first := self.first_divergence) is None:
            return ["No divergence."]
        names = (
            "nothing" if path is None else repr(path or "(model)") for path in (first.a, first.b)
        )
        place = "{} in a, {} in b".format(*names)
        stage = first.stage + (f", {first.mode} mode" if first.mode else "")
        size = f", error {first.error:.2g}" if 0 < first.error < math.inf else ""
        return [f"First divergence ({stage}): {place}{size}.", first.cause]

    def __repr__(self) -> str:
        rows = [STAGE_HEADINGS, *self._stage_rows()]
        rest = [*self._verdict(), *(f"Also, at {d.a!r}: {d.cause}" for d in self.divergences[1:6])]
        rest += [f"Known: {each}" for each in self.known] + [f"Note: {each}" for each in self.notes]
        heading = printable(f"a: {self.a}, b: {self.b}")
        return "\n".join([heading, "", table(rows, right=(2, 3)), "", *map(printable, rest)])

    def to_dict(self) -> dict[str, Any]:
        """Convert the report for JSON.

        Returns:
            The attributes, with "ok", "first_divergence" and "format_version". JSON has no
            infinity, so such an error is the text "inf".
        """

        def plain(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                k: repr(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs
            }

        fields = asdict(self, dict_factory=plain)
        first = next(iter(fields["divergences"]), None)
        return {"format_version": _VERSION, "ok": self.ok, "first_divergence": first, **fields}

    def save(self, path: StrPath) -> None:
        """Write the report to a file.

        Args:
            path: Ends in .json for `to_dict`, or in .html for a self-contained page with a plot.
        """
        from neutral_train.parity.page import page

        target = report_path(path)
        text = page(self) if target.suffix == ".html" else json.dumps(self.to_dict(), indent=1)
        with writing(target):
            write_text(target, text)


def report_path(path: StrPath) -> Path:
    target = Path(path)
    if target.suffix not in (".json", ".html"):
        raise UsageError(f"A report's name must end in .json or .html, not {target.name!r}.")
    return target
