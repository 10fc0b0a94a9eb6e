"""A Trainer's hooks: their order, their dispatch and their state."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from neutral_train.backend import random_state
from neutral_train.backend.registry import imported_backends
from neutral_train.engine.progress import Progress
from neutral_train.engine.stages import Stages, is_users_hook
from neutral_train.errors import UsageError
from neutral_train.utils.checks import listing

_log = logging.getLogger("neutral_train")

# A run can be saved in the middle of these stages, and resumed there.
AFTER_THE_STEP = ("after_update", "after_iter", "after_epoch")
_EACH_ITERATION = ("before_iter", "after_backward", "after_update", "after_iter")

Hook = TypeVar("Hook", bound=Stages)


class HookList:
    def __init__(self) -> None:
        self._registered: list[Stages] = []
        self._replaceable: list[Stages] = []
        self._listeners: dict[str, list[tuple[Stages, Callable[..., Any]]]] = {}
        self._unclaimed: dict[str, Any] | None = None  # Loaded state whose hook may yet come.
        self.evaluation_owners: dict[str, str] = {}  # The key of the hook that logs each name.
        self.running: tuple[str, Stages] | None = None  # The stage and hook being called.

    def __iter__(self) -> Iterator[Stages]:
        return iter(sorted(self._registered, key=lambda hook: hook.priority))

    def first(self, kind: type[Hook]) -> Hook:
        """For a default hook's class: such a hook can be replaced, but not removed."""
        return self.of_kind(kind)[0]

    def of_kind(self, kind: type[Hook]) -> list[Hook]:
        return [hook for hook in self._registered if isinstance(hook, kind)]

    def add(self, hook: Stages, is_default: bool = False) -> None:
        """A hook of a default hook's class takes its place, so that nothing is done twice."""
        if any(hook is other for other in self._registered):
            raise UsageError(f"This {hook.class_name} is already registered.")
        replaced = [default for default in self._replaceable if isinstance(hook, type(default))]
        for default in replaced:
            self._replaceable.remove(default)
            self._registered = [other for other in self._registered if other is not default]
        self._registered.append(hook)
        if is_default:
            self._replaceable.append(hook)
        self._listeners = {}
        if self._unclaimed is not None and hook.checkpointable:
            key = self._keys()[id(hook)]
            if key in self._unclaimed:
                hook.load_state_dict(self._unclaimed[key])  # type: ignore[attr-defined]

    def remove_all(self) -> list[Stages]:
        hooks = self._registered
        self._registered, self._replaceable, self._listeners = [], [], {}
        return hooks

    def start(self) -> None:
        """Settle the list for a run, and report loaded state that found no hook."""
        self._listeners, self.running = {}, None
        if self._unclaimed is None:
            return
        saved, stateful = self._unclaimed, self._stateful()
        self._unclaimed = None
        if unused := [key for key in saved if key not in stateful]:
            _log.warning("The checkpoint has state for %s, not registered now.", listing(unused))
        if fresh := [key for key in stateful if key not in saved]:
            _log.warning("The checkpoint has no state for %s: it starts afresh.", listing(fresh))

    def _listening(self, stage: str) -> list[tuple[Stages, Callable[..., Any]]]:
        """Only overridden stages are called: a step should not pay for empty methods."""
        if stage not in self._listeners:
            methods = [(hook, getattr(hook, stage)) for hook in self]
            empty, is_redone = getattr(Stages, stage), stage in AFTER_THE_STEP
            self._listeners[stage] = [
                (hook, _undoing_draws(method) if is_users_hook(hook) and is_redone else method)
                for hook, method in methods
                if getattr(method, "__func__", None) is not empty
            ]
        return self._listeners[stage]

    def listening_to(self, *stages: str) -> list[Stages]:
        return list({id(h): h for stage in stages for h, _ in self._listening(stage)}.values())

    def watch(self, progress: Progress) -> bool:
        """Whether this iteration matters to any hook. See `Stages.watches`."""
        if "watches" not in self._listeners:
            hooks = self.listening_to(*_EACH_ITERATION)
            self._listeners["watches"] = [(hook, _watches_of(hook)) for hook in hooks]
        return any(watches(progress) for _, watches in self._listeners["watches"])

    def has_ended_run(self, states: Mapping[str, Any]) -> bool:
        stateful = self._stateful().items()
        return any(key in states and hook.has_ended_run(states[key]) for key, hook in stateful)

    def key_of(self, hook: Stages) -> str:
        return self._keys().get(id(hook), hook.class_name)  # Another hook may drive it.

    def call(self, stage: str, skip: Collection[str] = ()) -> None:
        outer, listeners = self.running, self._listeners.get(stage)
        for hook, method in self._listening(stage) if listeners is None else listeners:
            if not skip or self._keys()[id(hook)] not in skip:
                self.running = (stage, hook)
                method()
        self.running = outer

    def report(self, error: BaseException) -> None:
        """Call `on_exception` on every hook. A failure in one must not hide `error`."""
        for hook, method in self._listening("on_exception"):
            try:
                method(error)
            except Exception:
                _log.exception("%s.on_exception failed as well.", hook.class_name)

    def cursor(self, running_hook_is_done: bool) -> dict[str, Any] | None:
        """Say which hooks have seen this iteration, if the others are about to."""
        stage, running = self.running or ("", None)
        if stage not in AFTER_THE_STEP:
            return None
        order = [id(hook) for hook in self]
        done = order[: order.index(id(running)) + running_hook_is_done]
        return {"stage": stage, "hooks_done": [self._keys()[identity] for identity in done]}

    def cursor_at_end(self) -> dict[str, Any]:
        return {"stage": "after_epoch", "hooks_done": list(self._keys().values())}

    def _keys(self) -> dict[int, str]:
        """Name the hooks "Name", "Name#2" and so on, by class and order of registration."""
        seen: Counter[str] = Counter()
        keys = {}
        for hook in self._registered:
            name = hook.class_name
            seen[name] += 1
            keys[id(hook)] = name if seen[name] == 1 else f"{name}#{seen[name]}"
        return keys

    def _stateful(self) -> dict[str, Any]:
        keys = self._keys()
        return {keys[id(hook)]: hook for hook in self._registered if hook.checkpointable}

    def state_dict(self) -> dict[str, Any]:
        states = {key: hook.state_dict() for key, hook in self._stateful().items()}
        return {**(self._unclaimed or {}), **states}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for key, hook in self._stateful().items():
            if key in states:
                hook.load_state_dict(states[key])
        self._unclaimed = dict(states)


def _watches_of(hook: Stages) -> Callable[[Progress], bool]:
    """A base class cannot answer for the stages that a subclass has written."""
    names = {"watches", *_EACH_ITERATION}
    nearest = next(own for own in map(vars, (hook, *type(hook).__mro__)) if names & own.keys())
    return hook.watches if "watches" in nearest else partial(Stages.watches, hook)


def _undoing_draws(method: Callable[[], None]) -> Callable[[], None]:
    """A resume calls the hook that failed again, and it must find the same random numbers."""
    return partial(random_state.undone_on_failure, imported_backends(), method)
