"""Writes operators.md from the converter's rules: `python docs/make_operators.py`."""

import sys
from collections import defaultdict
from pathlib import Path

from neutral_train_convert.rules import BUILT_IN

PAGE = Path(__file__).with_name("operators.md")
INTRODUCTION = """\
<!-- `python docs/make_operators.py` writes this page. -->

# Operators that convert

[The converter](converting.md) has rules for these {count} names. They are the names in a symbol file,
where `F.contrib.box_nms` is `_contrib_box_nms`, `F.random.uniform` is `_random_uniform` and `a + 1` is
`_plus_scalar`. Old spellings count as names of their own.

Any other operator is refused, and so is an attribute that a rule cannot convert exactly. The error lists them
all, and you can [add a rule](converting.md#operators).

| Family | Operators |
|---|---|
"""


def page() -> str:
    families = defaultdict(list)
    for name in sorted(BUILT_IN, key=lambda name: (name.lstrip("_").lower(), name)):
        families[BUILT_IN[name].__module__].append(f"`{name}`")
    rows = []
    for module, names in sorted(families.items()):
        title = str(sys.modules[module].__doc__).splitlines()[0].split(". ")[0].removesuffix(".")
        rows.append(f"| {title} | {', '.join(names)} |\n")
    return INTRODUCTION.format(count=len(BUILT_IN)) + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
