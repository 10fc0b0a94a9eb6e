"""Records the calls of a model's layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from neutral_train.debug.model_probe import ModelProbe


@dataclass(eq=False)
class CallNode:
    """One call of a layer, in the tree of calls that a forward pass makes."""

    path: str
    parent: "CallNode | None"
    inputs: Any
    outputs: Any = None
    has_returned: bool = False
    children: list["CallNode"] = field(default_factory=list)


class CallEvent(NamedTuple):
    """The start or the return of a call."""

    call: CallNode
    is_return: bool

    @property
    def values(self) -> Any:
        return self.call.outputs if self.is_return else self.call.inputs


class Trace:
    """`read` turns a call's arguments, or its result, into whatever is to be kept of them."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read
        self.events: list[CallEvent] = []
        self._open: CallNode | None = None
        self.failed: CallNode | None = None  # The innermost call that the latest error left.
        self._error: Exception | None = None

    @property
    def calls(self) -> Iterator[CallNode]:
        return (event.call for event in self.events if not event.is_return)

    def around(self, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = CallNode(path, self._open, self._read((args, kwargs)))
        if call.parent is not None:
            call.parent.children.append(call)
        self.events.append(CallEvent(call, False))
        self._open = call
        try:
            output = forward(*args, **kwargs)
            call.outputs, call.has_returned = self._read(output), True
        except Exception as error:
            if error is not self._error:
                self.failed, self._error = call, error
            raise
        finally:
            self._open = call.parent
        self.events.append(CallEvent(call, True))
        return output


def describe_span(probe: ModelProbe, events: list[CallEvent], index: int) -> str:
    """Name the code that runs between the event at `index` and the one before it."""
    before, after = events[index - 1], events[index]
    owner = after.call if after.is_return else after.call.parent
    if owner is None:
        return "the code around the model"
    if not owner.children:
        return probe.name(owner.path)
    places = [f"after {before.call.path!r}"] if before.is_return else []
    places += [] if after.is_return else [f"before {after.call.path!r}"]
    return f"the forward method of {probe.name(owner.path)}, {' and '.join(places)}"
