"""Renames a source's weights as the user asks, and finds the renaming that they may have meant."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from neutral_train._checks import suggestion, type_name
from neutral_train._weight_names import common_name
from neutral_train.errors import UsageError

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None

_WRAPPERS = ("module.", "_orig_mod.")


def without_wrappers(name: str) -> str:
    """Drop what DistributedDataParallel and torch.compile put in front."""
    while name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name


def renamed(names: Collection[str], rename: Rename) -> dict[str, str]:
    """Map each name to its new one. One that is renamed to None is left out."""
    if rename is None:
        return {name: name for name in names}
    if isinstance(rename, Mapping):
        _check_prefixes(rename, names)
        new_names = {name: _with_new_prefix(name, rename) for name in names}
    elif callable(rename):
        new_names = {name: rename(name) for name in names}
    else:
        raise UsageError(
            f"rename must be a dict of prefixes or a function, not {type_name(rename)}."
        )
    kept = {name: new for name, new in new_names.items() if new is not None}
    for new, count in Counter(kept.values()).items():
        if count > 1:
            sources = " and ".join(name for name in kept if kept[name] == new)
            raise UsageError(f"rename turns {sources} into the same name, {new}.")
    return kept


def _starts_with(name: str, prefix: str) -> bool:
    """ "layer1" is a prefix of "layer1.weight", but not of "layer10.weight"."""
    rest = name[len(prefix) :]
    ends_a_part = not prefix[-1:].isalnum() or not rest[:1].isalnum()
    return name.startswith(prefix) and ends_a_part


def _with_new_prefix(name: str, rename: Mapping[str, Any]) -> str | None:
    for spelling in (name, without_wrappers(name)):
        if matching := [prefix for prefix in rename if _starts_with(spelling, prefix)]:
            old = max(matching, key=len)
            return None if rename[old] is None else (rename[old] + spelling[len(old) :]).lstrip(".")
    return name


def _check_prefixes(rename: Mapping[str, Any], names: Collection[str]) -> None:
    spellings = {*names, *map(without_wrappers, names)}
    for prefix in rename:
        if not any(_starts_with(name, prefix) for name in spellings):
            known = {name[: n + 1] for name in spellings for n, c in enumerate(name) if c == "."}
            raise UsageError(
                f"rename has the prefix {prefix!r}, but no name in the source starts with it."
                + suggestion(prefix, known)
            )


def likeliest_renaming(fitting_pairs: Collection[tuple[str, str]]) -> tuple[str, str] | None:
    """Given (source, model) names of equal shape, return the swap of prefixes that joins most."""
    votes: Counter[tuple[str, str]] = Counter()
    for source, target in fitting_pairs:
        ours, theirs = common_name(source).split("."), common_name(target).split(".")
        while ours and theirs and ours[-1] == theirs[-1]:
            ours, theirs = ours[:-1], theirs[:-1]
            votes["".join(f"{part}." for part in ours), "".join(f"{part}." for part in theirs)] += 1
    if not votes:
        return None
    return max(votes, key=lambda swap: (votes[swap], -len(swap[0]) - len(swap[1])))
