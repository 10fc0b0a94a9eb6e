"""Lets the site show a docstring's example as code. In the source it is only indented."""

import re
import textwrap
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^Example::?\n((?:\n|    .*\n?)+)", re.MULTILINE)


def _fenced(found: re.Match[str]) -> str:
    code = re.sub(r" +# doctest:.*", "", textwrap.dedent(found[1]).strip())
    return f"```{'pycon' if code.startswith('>>>') else 'python'}\n{code}\n```\n\n"


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **others: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(_fenced, obj.docstring.value)
