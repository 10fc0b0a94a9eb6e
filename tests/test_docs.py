import doctest
import importlib
import inspect
import pkgutil
import re
import shlex
import subprocess
import sys

import pytest

import neutral_train as nt
from neutral_train.cli import main
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(nt.__path__, "neutral_train.")]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.needs("torch", "mxnet")
@pytest.mark.parametrize("page", [p for p in PAGES if python_blocks(p)], ids=lambda page: page.name)
def test_the_code_of_each_page_runs(page, monkeypatch):
    monkeypatch.syspath_prepend(".")
    namespace = {"__name__": "page"}
    kinds = "python|sh" if page.name.startswith("tutorial") else "python"
    for kind, block in re.findall(rf"^```({kinds})\n(.*?)^```", page.read_text(), re.S | re.M):
        if kind == "python":
            importlib.invalidate_caches()
            exec(compile(block, page.name, "exec"), namespace)
        elif (words := shlex.split(block))[0] == "neutral-train":
            assert main(words[1:]) == 0
        else:
            subprocess.run([sys.executable, *words[1:]], check=True)
    assert len(namespace) > 2


def test_links_lead_somewhere():
    targets = {
        page: {
            (page.parent / to).resolve()
            for to in re.findall(r"]\((?!https:)([^)#]+)", page.read_text())
        }
        for page in PAGES
    }
    assert [to for linked in targets.values() for to in linked if not to.exists()] == []


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0


def test_the_api_page_lists_exactly_the_public_names():
    listed = set()
    for modules, names, in_nt in re.findall(
        r"^\| (`neutral_train[^|]*) \| ([^|]*) \|( yes)?", (ROOT / "docs/api.md").read_text(), re.M
    ):
        for module in re.findall("`(.+?)`", modules):
            for name in re.findall("`(.+?)`", names):
                value = getattr(importlib.import_module(module), name)
                assert not in_nt or getattr(nt, name) is value
                listed.add(name)
    public = [nt, *(importlib.import_module(name) for name in MODULES if "__" not in name)]
    exported = {name for module in public for name in getattr(module, "__all__", ())}
    assert {name for name in exported - listed if f"neutral_train.{name}" not in MODULES} == set()


@pytest.mark.needs("torch", "mxnet")
def test_each_public_name_has_a_docstring_that_names_its_arguments():
    built_by_us = ("RunState", "Operator", "Value")
    modules = [nt, *(importlib.import_module(name) for name in MODULES if "__" not in name)]
    public = {n: getattr(m, n) for m in modules for n in getattr(m, "__all__", ())}
    for name, kind in list(public.items()):
        members = vars(kind).items() if inspect.isclass(kind) else ()
        public |= {f"{name}.{n}": m for n, m in members if not n.startswith(("_", "test_"))}
    lacking = []
    for name, value in public.items():
        is_ours = getattr(value, "__module__", "").startswith("neutral_train")
        if is_ours and (inspect.isfunction(value) or inspect.isclass(value)):
            text, is_error = inspect.getdoc(value) or "", name.endswith("Error")
            named = [] if is_error or name in built_by_us else inspect.signature(value).parameters
            if not text or any(each not in f"self {text}" for each in named):
                lacking.append(name)
    assert len(public) > 200 and lacking == []
