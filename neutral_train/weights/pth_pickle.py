"""Opens the pickles of a `torch.save` file without running anything in them.

Every class and function that they name is replaced by an inert stub, so a checkpoint that also
holds foreign objects still opens, and nothing is imported or called.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

from neutral_train.weights.pth_tensors import LazyTensor, is_tensor


class PickleStub:
    """Takes whatever pickle does to an object, and keeps what may lead to weights."""

    arguments: tuple[Any, ...]
    items: dict[Any, Any]  # Of a dict's subclass.
    state: Any = None

    def __new__(cls, *arguments: Any, **_: object) -> "PickleStub":  # Pickle may skip __init__.
        self = super().__new__(cls)
        self.arguments, self.items = arguments, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def _ignore(self, *args: object) -> None:
        pass

    __call__ = append = extend = add = _ignore


def unpickle(file: IO[bytes], resolve: Callable[[Any], Any] = lambda identity: None) -> Any:
    """Read one pickle. `resolve` gives what it keeps outside itself, such as a storage."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return _stub_for(module, name)

        def persistent_load(self, identity: Any) -> Any:
            return resolve(identity)

    return Unpickler(file, encoding="latin1").load()  # Files from Python 2 hold byte strings.


def _stub_for(module: str, name: str) -> Any:
    if (module, name) == ("collections", "OrderedDict"):
        return OrderedDict
    if module in ("builtins", "__builtin__") and name in ("set", "bytes"):
        return set if name == "set" else lambda *_: b""  # Only empty bytes are spelt as a call.
    if (module, name) == ("_codecs", "encode"):  # Any other bytes, in protocol 2.
        return lambda text, *_: text.encode("latin1")
    return type(name, (LazyTensor if is_tensor(module, name) else PickleStub,), {})
