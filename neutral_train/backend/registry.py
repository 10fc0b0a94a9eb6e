"""Finds backends, by name or from an object's class. There is no current backend."""

import sys
from functools import cache

from neutral_train.backend.contracts import Backend, Framework, Model
from neutral_train.errors import MissingDependencyError, NeutralTrainError, UsageError
from neutral_train.utils import import_hooks
from neutral_train.utils.checks import check_choice, type_name

__all__ = ["frameworks", "get_backend", "register_framework"]

ENTRY_POINT_GROUP = "neutral_train.backends"
_registered: dict[str, Framework] = {}
_loaded: dict[str, Backend] = {}


def register_framework(framework: Framework) -> None:
    """Add a backend that is not installed as an entry point.

    Args:
        framework: It replaces any other of its name.
    """
    _registered[framework.name] = _with_repairs_listed(framework)
    _loaded.pop(framework.name, None)
    _framework_of_class.cache_clear()


def frameworks() -> dict[str, Framework]:
    """Return every framework that has a backend, installed or not. None is imported."""
    return {**_from_entry_points(), **_registered}


@cache
def _from_entry_points() -> dict[str, Framework]:
    from importlib.metadata import entry_points

    points = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda p: p.name, reverse=True)
    return {point.name: _with_repairs_listed(point.load()) for point in points}


def _with_repairs_listed(framework: Framework) -> Framework:
    import_hooks.repairs.update(dict.fromkeys(framework.repaired_modules, framework.repair_imports))
    return framework


def get_backend(name: str) -> Backend:
    """Import a framework and return its backend.

    Args:
        name: A key of `frameworks()`, such as "torch".

    Raises:
        MissingDependencyError: It is absent or does not load. The message says what to do.
    """
    if name not in _loaded:
        framework = frameworks()[check_choice("backend", name, frameworks())]
        if reason := unavailable_reason(framework):
            raise MissingDependencyError(reason)
        try:
            backend = framework.load()
        except NeutralTrainError:
            raise
        except (ImportError, OSError, AttributeError) as error:
            fix = framework.fix_for(str(error)) or "Run `neutral-train doctor`."
            raise MissingDependencyError(
                f"{framework.title} does not load: {error}. {fix}"
            ) from error
        _loaded.setdefault(name, backend)
    return _loaded[name]


def unavailable_reason(framework: Framework) -> str | None:
    if reason := framework.unsupported_reason():
        return reason
    if not framework.is_installed():
        return f"{framework.title} is not installed: {framework.install_hint()}."
    return None


def imported_backends() -> list[Backend]:
    """Return the backends of the frameworks that this process has imported."""
    return [get_backend(name) for name in frameworks() if sys.modules.get(name) is not None]


def backend_of(value: object) -> Backend | None:
    """Return the backend whose framework defines `value`'s class or one of its bases."""
    name = _framework_of_class(type(value))  # type: ignore[arg-type]
    return None if name is None else get_backend(name)


@cache
def _framework_of_class(kind: type) -> str | None:
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return next((package for package in packages if package in frameworks()), None)


def backend_of_array(value: object) -> Backend | None:
    backend = backend_of(value)
    return backend if backend is not None and backend.arrays.is_array(value) else None


def backend_of_model(model: object) -> Backend:
    backend = backend_of(model)
    if backend is None or not backend.is_model(model):
        if not frameworks():
            raise MissingDependencyError(
                "No backend is registered. Install neutral_train with pip: putting its folder "
                "on the path is not enough."
            )
        titles = " or ".join(framework.title for framework in frameworks().values())
        got = f"the class {model.__name__} itself" if isinstance(model, type) else type_name(model)
        raise UsageError(f"Expected a {titles} model, but got {got}.")
    return backend


def wrap_model(model: object) -> Model:
    return backend_of_model(model).model(model)
