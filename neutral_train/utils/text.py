"""Plain text for people: tables, shapes and sizes."""

import sys
from collections.abc import Collection, Iterable, Sequence


def printable(text: str) -> str:
    """Names come from files and models, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(rows: Iterable[Sequence[object]], right: Collection[int] = ()) -> str:
    """Align the rows in columns. Those whose numbers are in `right` are flush right."""
    from rich import console, table, text  # Slow to import.

    grid = table.Table.grid(padding=(0, 2, 0, 0))
    for row in rows:
        # As Text, so that a name such as "[red]" or ":cat:" is no markup.
        grid.add_row(*(text.Text(printable(str(cell))) for cell in row))
    for number, column in enumerate(grid.columns):
        column.justify = "right" if number in right else "left"
    # Wide enough for any row, so that nothing is wrapped or cropped.
    lines = console.Console(width=sys.maxsize, height=1).render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def shapes_text(shapes: Iterable[Sequence[int]]) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


def bytes_text(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"


def last_line(text: object) -> str:
    return str(text).strip().rpartition("\n")[2]


def cause_line(error: BaseException) -> str:
    """PyTorch says the cause first. MXNet puts a trace first, and the cause last."""
    said = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    return said[-1 if "Traceback" in str(error) else 0]
