"""A report as one HTML page, with no script and nothing to fetch."""

import math

from neutral_train.parity.report import OUTPUT, STAGE_HEADINGS, Measurement, Report

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 890, 40, 280  # Of the plot, in the units of its viewBox.
_SMALLEST_POWER = -17


def page(report: Report) -> str:
    """Fill in page.html.jinja. Names come from models and files, so all text is escaped."""
    import jinja2  # Slow to import, and a JSON report does without.

    plotted = [each for each in report.measurements if each.stage in ("forward", "gradients")]
    layers = sorted(dict.fromkeys(each.a for each in plotted), key=lambda path: path == OUTPUT)
    gap = (_RIGHT - _LEFT - 60) / max(len(layers) - 1, 1)
    x = {path: round(_LEFT + 45 + gap * number, 1) for number, path in enumerate(layers)}
    series: dict[str, list[Measurement]] = {each.series or each.stage: [] for each in plotted}
    for each in sorted(plotted, key=lambda each: x[each.a]):
        series[each.series or each.stage].append(each)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("neutral_train", "parity"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("page.html.jinja").render(
        report=report,
        verdict=report._verdict(),
        further=[f"{each.stage}, at {each.a!r}: {each.cause}" for each in report.divergences[1:]],
        stage_headings=STAGE_HEADINGS,
        stage_rows=report._stage_rows(),
        plot={"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM, "series": series},
        labelled=layers[:: math.ceil(len(layers) / 40) or 1],
        x=x,
        y=_height,
    )


def _height(error: float) -> float:
    power = min(max(math.log10(error), _SMALLEST_POWER), 1) if error else _SMALLEST_POWER
    return round(_BOTTOM - (power - _SMALLEST_POWER) / (1 - _SMALLEST_POWER) * (_BOTTOM - _TOP), 1)
