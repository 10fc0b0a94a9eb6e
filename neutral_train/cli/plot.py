"""Draw the curves of several runs into a PNG."""

import argparse
from fnmatch import fnmatchcase
from pathlib import Path

from neutral_train.errors import UsageError
from neutral_train.utils.checks import check_int, listing, suggestion
from neutral_train.utils.files import atomic_write, writing
from neutral_train.utils.fonts import fonts_for
from neutral_train.utils.text import printable

_MOST_PANELS = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder or an event file")
    parser.add_argument("--tags", nargs="+", metavar="PATTERN", help="default: all but the times")
    parser.add_argument("-o", "--output", default="curves.png", help="default: %(default)s")
    parser.add_argument("--smooth", type=int, default=1, metavar="N", help="mean of the last N")
    parser.add_argument("--log", action="store_true", help="a logarithmic value axis")


def run(args: argparse.Namespace) -> int:
    from neutral_train.debug import read_events
    from neutral_train.debug.curves import draw_curves

    output, window = Path(args.output), check_int("--smooth", args.smooth, 1)
    if output.suffix.lower() != ".png":
        raise UsageError(f"The output must end in .png, not {output.name!r}.")
    runs = {name: read_events(name).scalars for name in args.runs}
    tags = _choose(list(dict.fromkeys(tag for each in runs.values() for tag in each)), args.tags)
    with fonts_for([*runs, *tags]), writing(output), atomic_write(output) as partial:
        draw_curves(runs, tags, window, args.log).savefig(partial, format="png", dpi=110)
    print(f"Drew {printable(listing(tags, 8))} into {output}")
    return 0


def _choose(known: list[str], patterns: list[str] | None) -> list[str]:
    if not known:
        raise UsageError("These runs have no scalars yet.")
    if patterns is None:
        chosen = [tag for tag in known if not tag.endswith("_time")] or known
        if len(chosen) > _MOST_PANELS:  # A WatchHook's curves would crowd the others out.
            chosen = [tag for tag in chosen if "/" not in tag] or chosen
    else:
        chosen = []
        for pattern in patterns:
            matches = [tag for tag in known if tag == pattern or fnmatchcase(tag, pattern)]
            if not matches:
                hint = suggestion(pattern, known) or f" The tags are {listing(known, 8)}."
                raise UsageError(f"No tag matches {pattern!r}.{hint}")
            chosen += [tag for tag in matches if tag not in chosen]
    if len(chosen) > _MOST_PANELS:
        print(f"Drawing the first {_MOST_PANELS} of {len(chosen)} tags. Choose with --tags.")
    return chosen[:_MOST_PANELS]
