"""A run's config: a YAML file, overrides from the command line, and where each value came from."""

import inspect
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from neutral_train.backend.registry import frameworks, unavailable_reason
from neutral_train.config.argument_values import MASK, holds_mask, masked, to_plain
from neutral_train.config.yaml_file import Document, KeyPath
from neutral_train.config.yaml_parser import parse_value
from neutral_train.engine.progress import LIMITS
from neutral_train.errors import ConfigError, MissingDependencyError
from neutral_train.utils.checks import BadArgument, check_choice, check_int, suggestion

VERSION = 1
SECTIONS = ("model", "data", "optimizer", "schedule", "trainer")
_TOP_LEVEL_KEYS = ("version", "task", "backend", "work_dir", "seed", "loss", *SECTIONS)
_TEXT_KEYS = ("name", "root", "work_dir")  # A folder may be called 2024 or "no".

Built = TypeVar("Built")


class Config:
    """A run's settings. A task reads them with `section`, and passes them on with `build`.

    `values` is what the user wrote. `resolved` grows, with defaults, as the run is built. That is
    what gets saved, so its secrets are masked. So are those in errors.

    Args:
        document: The parsed file.
        overrides: Words such as "optimizer.lr=0.1".
        resume: As the option of `neutral-train train`.
        fresh: The same.
    """

    def __init__(
        self,
        document: Document,
        overrides: Iterable[str] = (),
        *,
        resume: str | None = None,
        fresh: bool = False,
    ) -> None:
        self.resume, self.fresh = resume, fresh
        self._document = document
        self._overridden: dict[KeyPath, str] = {}
        self.folder = Path(document.path).parent  # The user's code may lie there.
        self.name = Path(document.path).stem  # Of the run.
        self.preferred_backends = list(frameworks())
        self.values: dict[str, Any] = dict(document.data)
        self._name_bare_sections()
        for override in overrides:
            self._apply(override)
        with self.blaming():
            if check_int("version", self.get("version", VERSION), 1) > VERSION:
                raise BadArgument(
                    f"this config has version {self.values['version']}, and this neutral_train "
                    f"reads up to {VERSION}. Upgrade neutral_train.",
                    "version",
                )
        self.check_keys((), self.values, _TOP_LEVEL_KEYS)
        self._refuse_masks(self.values)
        self.resolved: dict[str, Any] = {"version": VERSION}

    def _name_bare_sections(self) -> None:
        """`model: cnn` is short for `model: {name: cnn}`."""
        for section in SECTIONS:
            value = self.values.get(section)
            if isinstance(value, str) and section != "trainer" and ": " not in value:
                value = {"name": value}
            elif value is not None and not isinstance(value, dict):
                problem = f"{section} must hold `key: value` lines, with a space after each colon."
                raise self.error((section,), problem)
            self.values[section] = dict(value or {})

    def _refuse_masks(self, values: Mapping[str, Any], *section: str) -> None:
        for key, value in values.items():
            if isinstance(value, dict):
                self._refuse_masks(value, *section, str(key))
            elif holds_mask(value):
                name = ".".join((*section, str(key)))
                problem = f"{name} was masked when this config was saved. Add {name}=VALUE."
                raise self.error((*section, key), problem)

    def _apply(self, override: str) -> None:
        path, equals, text = override.partition("=")
        keys = tuple(path.strip().split("."))
        if not equals or not all(keys):
            start = re.sub(r"(?s)([^\w.-]).+", r"\1...", override)  # The rest may be a secret.
            raise ConfigError(f"An override looks like optimizer.lr=0.1, not {start!r}.")
        value = parse_value(text)
        has_secret = any(_secrets_in(value, key) for key in keys)
        self._overridden[keys] = f"{path}={MASK}" if has_secret else override
        if not text:  # As from a shell variable that is not set.
            raise self.error(keys, "there is no value. For the default, write null.")
        node = self.values
        for key in keys[:-1]:
            if not isinstance(node.setdefault(key, {}), dict):
                raise self.error(keys, f"{key} is a single value, and has no {keys[-1]!r}.")
            node = node[key]
        is_text = keys[-1] in _TEXT_KEYS and isinstance(value, (int, float))
        if keys[0] == "trainer" and value and keys[-1] in LIMITS:
            self._replace_limit(node, keys[-1])
        node[keys[-1]] = text if is_text else value
        self._name_bare_sections()

    def _replace_limit(self, trainer: dict[str, Any], limit: str) -> None:
        """Periods count in the limit's unit, so the file's own cannot outlast a change of it."""
        if limit != next((name for name in LIMITS if trainer.get(name)), "max_epochs"):
            for period in ("eval_period", "checkpoint_period"):
                if trainer.get(period) and not self.is_overridden("trainer", period):
                    del trainer[period]
        for name in LIMITS:
            trainer.pop(name, None)
        if not self.is_overridden("trainer", "min_updates"):
            trainer.pop("min_updates", None)

    @property
    def named_backend(self) -> str | None:
        """The backend that the user asked for, if any."""
        with self.blaming():
            named = self.get("backend")
            return None if named is None else check_choice("backend", named, frameworks())

    def backend(self, choices: Collection[str] | None = None) -> str:
        """Return the backend that the user named, else the first of `choices` that is installed."""
        if self.named_backend is not None:
            return self.named_backend
        known = [name for name in self.preferred_backends if choices is None or name in choices]
        reasons = {name: unavailable_reason(frameworks()[name]) for name in known}
        for name, reason in reasons.items():
            if reason is None:
                return name
        raise MissingDependencyError(" ".join(map(str, reasons.values())) or "No backend is named.")

    @property
    def work_dir(self) -> str:
        """The run's folder. Its default depends on the backend."""
        default = f"{self.name}-{self.resolved.get('backend') or self.backend()}"
        return os.path.expanduser(str(self.get("work_dir", Path("work_dir", default))))

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of a `key` at the top level, or `default`."""
        value = self._as_typed((key,), self.values.get(key))
        return default if value is None else value

    def section(self, name: str) -> dict[str, Any]:
        """Return a copy of the section `name`. A null value stands for the default."""
        entries = self.values[name].items()
        return {k: self._as_typed((name, k), value) for k, value in entries if value is not None}

    def is_overridden(self, *keys: str) -> bool:
        """Whether the command line has set the value at `keys`."""
        return keys in self._overridden

    def _as_typed(self, keys: KeyPath, value: Any) -> Any:
        if keys[-1] in _TEXT_KEYS and isinstance(value, (int, float)):
            return self._document.spellings.get(keys, str(value))
        return value

    def error(self, keys: KeyPath, problem: str) -> ConfigError:
        """Return an error that tells of `problem` at the line that holds `keys`."""
        keys = tuple(map(str, keys))
        for secret in sorted(_secrets_in(self.values), key=len, reverse=True):
            problem = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, problem)
        for typed, override in reversed(self._overridden.items()):
            # The override set this value or its section, or brought an unknown section in.
            brought_in = typed[: len(keys)] == keys and keys not in self._document.lines
            if keys and (keys[: len(typed)] == typed or brought_in):
                return ConfigError(f"In the override {override}: {problem}")
        return ConfigError(f"{self._document.where(keys)}: {problem}")

    @contextmanager
    def blaming(self, *section: str) -> Iterator[None]:
        """Report a bad argument at the line of `section` that gave it."""
        try:
            yield
        except BadArgument as error:
            # The Trainer is the first to hold the optimizer's groups against the model.
            keys = ("optimizer", "groups") if error.argument == "groups" else None
            raise self.error(keys or (*section, error.argument), str(error)) from None

    def check_keys(self, section: KeyPath, given: Iterable[Any], known: Collection[str]) -> None:
        """Refuse any key `given` in `section` that is not `known`."""
        if not (unknown := [key for key in given if key not in known]):
            return
        key = unknown[0]
        hint = suggestion(key, known) or f" Known keys: {', '.join(known) or 'none'}."
        if ":" in str(key) or "=" in str(key):
            hint = " Write `key: value`, with a colon and then a space."
        elif self._is_for_another_name(section, key):
            stale = (each for each in unknown if self._is_for_another_name(section, each))
            words = " ".join(f"{section[0]}.{each}=null" for each in stale)
            hint += f" To do without what the file sets, add {words}"
        place = f" in {section[0]}" if section else ""
        raise self.error((*section, key), f"unknown key {key!r}{place}.{hint}")

    def _is_for_another_name(self, section: KeyPath, key: Any) -> bool:
        """Whether the file gave `key`, and the command line then renamed its section's part."""
        is_renamed = len(section) == 1 and self.is_overridden(*section, "name")
        return is_renamed and not self.is_overridden(*section, key)

    def build(
        self,
        section: str,
        factory: Callable[..., Built],
        settings: Mapping[str, Any],
        offered: Mapping[str, Any] | None = None,
        also_known: Collection[str] = ("name",),
        *,
        fixed: Mapping[str, Any] | None = None,
        saves_defaults: bool = True,
    ) -> Built:
        """Call a function with settings, note them in `resolved`, and report bad ones by line.

        Args:
            section: Where the settings stand, such as "model".
            factory: The function.
            settings: Its arguments. One that it does not take is an error.
            offered: More arguments, for it to take if it names them.
            also_known: The section's other keys, for a suggestion.
            fixed: Arguments that are no settings.
            saves_defaults: False for a user's function, whose defaults may be secrets.
        """
        fixed = fixed or {}
        parameters = [
            p for p in inspect.signature(factory).parameters.values() if p.name not in fixed
        ]
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            self.check_keys((section,), settings, [*also_known, *named])
        arguments = {name: value for name, value in (offered or {}).items() if name in named}
        arguments.update(settings)
        defaults = {}
        for name, parameter in named.items():
            if name not in arguments and parameter.default is parameter.empty:
                raise self.error((section,), f"{section} needs the key {name!r}.")
            if saves_defaults and name not in arguments and _survives_yaml(parameter.default):
                defaults[name] = parameter.default
        self.resolved.setdefault(section, {}).update(masked(to_plain({**settings, **defaults})))
        with self.blaming(section):
            return factory(**arguments, **fixed)


def _secrets_in(value: Any, key: str = "") -> list[str]:
    found: list[str] = []
    masked(value, key, found)
    return found


def _survives_yaml(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_survives_yaml, value))
    return type(value) in (bool, int, float, str)
