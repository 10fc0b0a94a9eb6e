"""Renames a source's weights as the user asks, and writes the `rename` that joins given names."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from neutral_train.errors import UsageError
from neutral_train.utils.checks import suggestion, type_name
from neutral_train.weights.key_names import canonical_name, without_wrappers

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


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


def prefixes_for(
    pairs: Mapping[str, str], settled: Collection[str], given: Mapping[str, str | None]
) -> dict[str, str]:
    """Return a few prefixes that, added to `given`, send each source name to its partner.

    They leave the `settled` names alone.
    """
    prefixes: dict[str, str] = {}

    def arrives(name: str, rename: Mapping[str, str | None]) -> bool:
        return canonical_name(_with_new_prefix(name, rename) or "") == canonical_name(pairs[name])

    def serves(old: str, new: str) -> bool:
        trial = {**given, old: new}
        return not any(_starts_with(name, old) for name in settled) and all(
            arrives(name, trial) for name in pairs if _starts_with(name, old)
        )

    for name in sorted(pairs):  # "weight" comes before "weight_v", of which it is a prefix.
        if not arrives(name, {**given, **prefixes}):
            swaps = (swap for swap in _swaps(name, pairs[name]) if serves(*swap))
            old, new = next(swaps, (name, pairs[name]))
            prefixes[old] = new
    return prefixes


def _swaps(name: str, target: str) -> Iterator[tuple[str, str]]:
    """The swaps of prefixes that turn `name` into `target`, the shortest first."""
    ends, target_ends = ([0, *(m.end() for m in re.finditer(r"[._]", n))] for n in (name, target))
    for end in ends:
        for new in (target[:each] for each in target_ends):
            is_whole = not new.endswith("_") and (name[end - 1 : end] != "_" or "." not in name)
            if is_whole and canonical_name(new + name[end:]) == canonical_name(target):
                yield name[:end], new
