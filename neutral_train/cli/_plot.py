"""Draw the curves of several runs into a PNG."""

import argparse
import math
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from neutral_train._checks import check_int, listing, suggestion
from neutral_train._files import atomic_write, writing
from neutral_train._imports import require
from neutral_train._text import printable
from neutral_train.errors import UsageError

_MOST_PANELS = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder or an event file")
    parser.add_argument("--tags", nargs="+", metavar="PATTERN", help="default: all but the times")
    parser.add_argument("-o", "--output", default="curves.png", help="default: %(default)s")
    parser.add_argument("--smooth", type=int, default=1, metavar="N", help="mean of the last N")
    parser.add_argument("--log", action="store_true", help="a logarithmic value axis")


def run(args: argparse.Namespace) -> int:
    from neutral_train.debug import read_events

    figures = require("matplotlib.figure", "plot", "plot")
    output, window = Path(args.output), check_int("--smooth", args.smooth, 1)
    if output.suffix.lower() != ".png":
        raise UsageError(f"The output must end in .png, not {output.name!r}.")
    runs = {name: read_events(name).scalars for name in args.runs}
    tags = _choose(list(dict.fromkeys(tag for each in runs.values() for tag in each)), args.tags)
    columns = min(len(tags), 2 if len(tags) == 4 else 3)
    rows = math.ceil(len(tags) / columns)
    figure = figures.Figure(figsize=(4.8 * columns, 3.2 * rows + 0.5), layout="constrained")
    lines: dict[str, Any] = {}
    for number, tag in enumerate(tags, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="iteration")
        axes.set_title(printable(tag), parse_math=False)
        axes.grid(alpha=0.3)
        for index, (name, scalars) in enumerate(runs.items()):
            if tag in scalars:
                lines[name] = _draw(axes, scalars[tag], window, index)
        if args.log and any(p.value > 0 for each in runs.values() for p in each.get(tag, ())):
            axes.set_yscale("log")
    # The labels are set afterwards, because a legend leaves out those that start with "_".
    legend = figure.legend(
        lines.values(), ["run"] * len(lines), loc="outside upper center", ncols=columns
    )
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=printable(name), parse_math=False)
    with writing(output), atomic_write(output) as partial:
        figure.savefig(partial, format="png", dpi=110)
    print(f"Drew {printable(listing(tags, 8))} into {output}")
    return 0


def _choose(known: list[str], patterns: list[str] | None) -> list[str]:
    if not known:
        raise UsageError("These runs have no scalars yet.")
    if patterns is None:
        usual = [tag for tag in known if not tag.endswith("_time")] or known
        if len(usual) > _MOST_PANELS:  # A WatchHook's curves would crowd the others out.
            usual = [tag for tag in usual if "/" not in tag] or usual
        chosen = usual
    else:
        chosen = []
        for pattern in patterns:
            if not (
                matches := [tag for tag in known if tag == pattern or fnmatchcase(tag, pattern)]
            ):
                hint = suggestion(pattern, known) or f" The tags are {listing(known, 8)}."
                raise UsageError(f"No tag matches {pattern!r}.{hint}")
            chosen += [tag for tag in matches if tag not in chosen]
    if len(chosen) > _MOST_PANELS:
        print(f"Drawing the first {_MOST_PANELS} of {len(chosen)} tags. Choose with --tags.")
    return chosen[:_MOST_PANELS]


def _draw(axes: Any, points: list[Any], window: int, index: int) -> Any:
    steps, values = np.array(sorted((p.step, p.value) for p in points)).T
    style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
    is_sparse = len(steps) < 30  # Such as evaluations, which smoothing would only delay.
    if window > 1 and not is_sparse:
        axes.plot(steps, values, alpha=0.2, **style)
        sums = np.convolve(values, np.ones(window))[: len(values)]
        values = sums / np.minimum(np.arange(len(values)) + 1, window)
    return axes.plot(steps, values, marker="." if is_sparse else "", **style)[0]
