"""Plain text for people: tables, shapes and sizes."""

from collections.abc import Collection, Iterable, Sequence


def printable(text: str) -> str:
    """Names come from files and models, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(rows: Iterable[Sequence[object]], right: Collection[int] = ()) -> str:
    """Align the rows in columns. Those whose numbers are in `right` are flush right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            (cell.rjust if n in right else cell.ljust)(widths[n]) for n, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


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
