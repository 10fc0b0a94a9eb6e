"""Finds the function or class that a config names as `module:name` or `file.py:name`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from neutral_train.utils.checks import BadArgument, suggestion


class _SourceLoader(machinery.SourceFileLoader):
    """Bypasses the bytecode cache, which misses an edit of the same size in the same second."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        if self.is_package(fullname):
            _import_from_source(Path(self.path).parent)
        return self.source_to_code(self.source, self.path)


def _import_from_source(folder: Path) -> None:
    sys.path_importer_cache[str(folder)] = machinery.FileFinder(
        str(folder),
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


def _add_to_path(folder: Path) -> None:
    _import_from_source(folder)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and (":" in name or "." in name)


def import_callable(path: str, config_folder: Path, key: str = "name") -> Callable[..., Any]:
    """Look in the working folder, beside the config, and among the installed packages."""
    if ":" not in path and path.endswith(".py"):
        raise BadArgument(f"name the function or class as well: {path}:build.", key)
    source, _, attribute = path.rpartition(":" if ":" in path else ".")
    folders = [Path.cwd(), config_folder.resolve()]
    for folder in folders:
        _add_to_path(folder)
    found: Any = _load_file(source, folders, key) if source.endswith(".py") else _load(source, key)
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise BadArgument(f"{source} has no {part!r}.{suggestion(part, dir(found))}", key)
        found = getattr(found, part)
    if not callable(found):
        raise BadArgument(f"{path} must be a function or a class.", key)
    return found  # type: ignore[no-any-return]


def run_file(file: Path) -> ModuleType:
    """Run a file as a module. A module of the same name, imported or not, is left alone."""
    name = file.stem
    other = name.isidentifier() and machinery.PathFinder.find_spec(name)
    if name in sys.modules or (other and other.origin not in (None, str(file))):
        name = f"{name}_{len(sys.modules)}"
    _add_to_path(file.parent)  # For the file's own imports.
    spec = importlib.util.spec_from_file_location(name, file, loader=_SourceLoader(name, str(file)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def absolute_path(path: str, config_folder: Path) -> str:
    """Return `path` in a form that still works from a copy of the config in another folder."""
    source, _, attribute = path.rpartition(":" if ":" in path else ".")
    file = source if source.endswith(".py") else f"{source}.py"
    for folder in (Path.cwd(), config_folder.resolve()):
        if (folder / file).is_file():
            return f"{folder / file}:{attribute}"
    return path


def _load(module: str, key: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        missing = getattr(error, "name", None)
        if module[:1].isidentifier() and not f"{module}.".startswith(f"{missing}."):
            raise  # The module was found, and failed by itself.
        raise BadArgument(
            f"there is no module {module!r} in the working folder, beside the config or among "
            "the installed packages.",
            key,
        ) from None


def _load_file(source: str, folders: list[Path], key: str) -> ModuleType:
    file = next((folder / source for folder in folders if (folder / source).is_file()), None)
    if file is None:
        raise BadArgument(f"there is no file {source} here or beside the config.", key)
    loaded = sys.modules.get(file.stem)
    if loaded is None or getattr(loaded, "__file__", None) != str(file):
        return run_file(file)
    loader = loaded.__loader__
    if isinstance(loader, _SourceLoader) and loader.source != file.read_bytes():
        del sys.modules[file.stem]
        return run_file(file)
    return loaded
