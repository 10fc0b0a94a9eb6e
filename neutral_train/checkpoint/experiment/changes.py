"""Says how one experiment's record differs from another's."""

from collections.abc import Sequence
from typing import Any

from neutral_train.backend.registry import frameworks
from neutral_train.checkpoint.experiment.settings import FROZEN_VALUES
from neutral_train.utils.differences import Difference, differences
from neutral_train.utils.text import printable

Record = dict[str, Any]
ANY = "any"
BATCH = ("samples for an update", "batches for an update")  # On each rank, and on all together.
_PERHAPS_DRAWN = ("the framework's", "the sampler's", FROZEN_VALUES)  # Two seeds, and a teacher.


def changes(before: Record, now: Record, may_be_requeued: bool) -> list[str]:
    """Return a phrase for each difference. None means that it is the same experiment."""
    found = [
        each
        for each in differences(before, now)
        if each.path[0] not in ("limit", "class names", *BATCH)
        and not _follows_the_limit(each, before["limit"], now["limit"])
        # A script may draw these anew each time, so they alone never refuse its rerun.
        and not (may_be_requeued and each.path[-1] in _PERHAPS_DRAWN)
    ]
    for key in before.keys() & now.keys() & set(BATCH):  # Either may be kept as ranks are added.
        if all(old != new for old, new in zip(before[key], now[key], strict=True)):
            found.append(Difference((key,), before[key][1], now[key][1]))
    phrases = [*filter(None, [change_of_classes(before, now)]), *map(_phrase, found)]
    return list(dict.fromkeys(map(printable, phrases)))


def change_of_classes(before: Record, now: Record) -> str | None:
    old, new = before.get("class names"), now.get("class names")
    if old is None or new is None or old == new:
        return None
    pairs = enumerate(zip([*old, None], [*new, None], strict=False))
    n, (was, is_now) = next(pair for pair in pairs if pair[1][0] != pair[1][1])
    return printable(f"class {n} was {was!r} and is now {is_now!r}")


def _follows_the_limit(change: Difference, before: Sequence[int], now: Sequence[int]) -> bool:
    """A length such as `epochs`, `epochs - warmup` or `0.8 * updates`."""
    path, old, new = change
    is_count = all(type(n) is int or (type(n) is float and "step" in path[-1]) for n in (old, new))
    if (
        path[0].partition("#")[0] not in ("schedule", "warmup")
        or path[-1] == "patience"
        or not is_count
    ):
        return False
    return any(
        new - old == b - a or abs(new - old * b / a) < max(1, b / a) + (type(new) is float)
        for a, b in zip(before, now, strict=True)
        if a and b and a != b
    )


def _phrase(change: Difference) -> str:
    (part, *rest), before, now = change
    if "contents" in rest or "subset" in rest:
        return "the samples are others"
    rest = [key for key in rest if key.split()[0] not in (ANY, *frameworks())]
    if rest and rest[-1].startswith("code"):
        return f"the code of the {part} has changed{''.join(f', in {key}' for key in rest[:-1])}"
    what = f"the {part} ({' '.join(rest)})" if rest else f"the {part}"
    if _is_opaque(before) or _is_opaque(now):
        return f"{what} has changed"
    return f"{what} was {_shown(before)} and is now {_shown(now)}"


def _is_opaque(value: Any) -> bool:
    is_long = len(str(value)) > 60
    return is_long or isinstance(value, dict) or (isinstance(value, str) and value.startswith("#"))


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)
