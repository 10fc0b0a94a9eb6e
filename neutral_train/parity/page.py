"""A report as one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from neutral_train.parity.report import OUTPUT, STAGE_HEADINGS

if TYPE_CHECKING:
    from neutral_train.parity.report import Measurement, Report

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330 }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin-top: 2rem }
.verdict { border-left: 5px solid #1a7f37; background: #eefaf0; padding: .2rem 1rem }
.verdict.bad { border-color: #c62828; background: #fdf0f0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
td, th { text-align: left; padding: .25rem .6rem }
td, th { border-bottom: 1px solid #dde1e7; overflow-wrap: anywhere }
tr.bad { color: #c62828; font-weight: 600 } summary { cursor: pointer; margin: .5rem 0 }
svg { width: 100%; height: auto; font-size: 12px } svg text { fill: #4a5466 }
"""
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56616f")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 920, 60, 890, 40, 280
_SMALLEST_POWER = -17


def page(report: "Report") -> str:
    heading, *cause = report._verdict()
    verdict = f"<p><b>{escape(heading)}</b></p>" + "".join(
        f"<p>{escape(each)}</p>" for each in cause
    )
    stages = ((row, row[1] != "same") for row in report._stage_rows())
    details = (
        ((f"{m.stage} {m.series}", m.a, m.b, f"{m.error:.1e}", f"{m.tolerance:.0e}"), not m.ok)
        for m in report.measurements
    )
    others = [f"{each.stage}, at {each.a!r}: {each.cause}" for each in report.divergences[1:]]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Parity report</title><style>{_STYLE}</style>",
            f"<h1>{escape(report.a)} (a) against {escape(report.b)} (b)</h1>",
            f'<div class="verdict{"" if report.ok else " bad"}">{verdict}</div>',
            _plot([each for each in report.measurements if each.stage in ("forward", "gradients")]),
            "<h2>Stages</h2>",
            _table(STAGE_HEADINGS, stages),
            _list("Further divergences", others),
            _list("Known differences between the frameworks", report.known),
            _list("Notes", report.notes),
            "<details><summary>Every measurement</summary>",
            _table(("Stage", "In a", "In b", "Error", "Allowed"), details),
            "</details></html>\n",
        ]
    )


def _table(headings: Sequence[str], rows: Iterable[tuple[Sequence[str], bool]]) -> str:
    lines = ["<tr>" + "".join(f"<th>{each}</th>" for each in headings)]
    for cells, is_bad in rows:
        lines.append(
            ('<tr class="bad">' if is_bad else "<tr>")
            + "".join(f"<td>{escape(c)}</td>" for c in cells)
        )
    return "<table>" + "\n".join(lines) + "</table>"


def _list(title: str, items: list[str]) -> str:
    return (
        f"<h2>{title}</h2><ul>{''.join(f'<li>{escape(each)}</li>' for each in items)}</ul>"
        if items
        else ""
    )


def _height(error: float) -> float:
    power = min(max(math.log10(error), _SMALLEST_POWER), 1) if error else _SMALLEST_POWER
    return _BOTTOM - (power - _SMALLEST_POWER) / (1 - _SMALLEST_POWER) * (_BOTTOM - _TOP)


def _text(x: float, y: float, text: str, style: str = "text-anchor:end", turn: int = 0) -> str:
    place = f"translate({x:.1f} {y:.1f}) rotate({turn})"
    return f'<text transform="{place}" style="{style}">{escape(text)}</text>'


def _rule(error: float, look: str) -> str:
    return f'<path d="M{_LEFT} {_height(error):.1f}H{_RIGHT}" {look}/>'


def _plot(measurements: list["Measurement"]) -> str:
    if not measurements:
        return ""
    layers = sorted(dict.fromkeys(m.a for m in measurements), key=lambda path: path == OUTPUT)
    gap = (_RIGHT - _LEFT - 60) / max(len(layers) - 1, 1)
    across = {path: _LEFT + 45 + gap * number for number, path in enumerate(layers)}
    parts = []
    for power in range(-16, 1, 4):
        parts += [
            _rule(10.0**power, 'stroke="#dde1e7"'),
            _text(_LEFT - 8, _height(10.0**power) + 4, f"1e{power}"),
        ]
    for path in layers[:: math.ceil(len(layers) / 40)]:
        parts.append(
            _text(
                across[path], _BOTTOM + 14, path if len(path) <= 20 else f"…{path[-19:]}", turn=-45
            )
        )
    for number, name in enumerate(dict.fromkeys(m.series or m.stage for m in measurements)):
        own = sorted(
            (m for m in measurements if (m.series or m.stage) == name), key=lambda m: across[m.a]
        )
        colour = _COLOURS[number % len(_COLOURS)]
        parts += [
            *_series(own, across, colour),
            _text(_LEFT + 145 * number, 20, f"● {name}", f"fill:{colour}"),
        ]
    parts.append(
        _rule(min(m.tolerance for m in measurements), 'stroke="#c62828" stroke-dasharray="5 4"')
    )
    parts.append(_text(_RIGHT, 20, "- - least tolerance", "text-anchor:end;fill:#c62828"))
    return (
        "<h2>Error by depth</h2><p>Each layer gets the same input in both models, so an error "
        f'shows only where it arises.</p><svg viewBox="0 0 {_WIDTH} 390" role="img" '
        f'aria-label="Error by depth">{"".join(parts)}</svg>'
    )


def _series(measurements: list["Measurement"], across: dict[str, float], colour: str) -> list[str]:
    points = [(f"{across[each.a]:.1f}", f"{_height(each.error):.1f}") for each in measurements]
    line = " ".join(map(",".join, points))
    parts = [f'<polyline points="{line}" fill="none" stroke="{colour}" opacity=".6"/>']
    for each, (x, y) in zip(measurements, points, strict=True):
        look = 'r="3"' if each.ok else 'r="5" stroke="#c62828" stroke-width="2"'
        title = escape(f"{each.a} / {each.b}: {each.error:.1e}")
        parts.append(
            f'<circle cx="{x}" cy="{y}" fill="{colour}" {look}><title>{title}</title></circle>'
        )
    return parts
