"""A figure of several runs' scalars, with a panel for each tag."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from neutral_train.debug.events import Scalar
from neutral_train.utils.imports import require
from neutral_train.utils.text import printable


def draw_curves(
    runs: Mapping[str, Mapping[str, list[Scalar]]], tags: list[str], window: int, is_log: bool
) -> Any:
    figures = require("matplotlib.figure", "plot", "plot")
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
        if is_log and any(p.value > 0 for each in runs.values() for p in each.get(tag, ())):
            axes.set_yscale("log")
    # The labels are set afterwards, because a legend leaves out those that start with "_".
    legend = figure.legend(
        lines.values(), ["run"] * len(lines), loc="outside upper center", ncols=columns
    )
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=printable(name), parse_math=False)
    return figure


def _draw(axes: Any, points: list[Scalar], window: int, index: int) -> Any:
    steps, values = np.array(sorted((p.step, p.value) for p in points)).T
    style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
    is_sparse = len(steps) < 30  # Such as evaluations, which smoothing would only delay.
    if window > 1 and not is_sparse:
        axes.plot(steps, values, alpha=0.2, **style)
        sums = np.convolve(values, np.ones(window))[: len(values)]
        values = sums / np.minimum(np.arange(len(values)) + 1, window)
    return axes.plot(steps, values, marker="." if is_sparse else "", **style)[0]
