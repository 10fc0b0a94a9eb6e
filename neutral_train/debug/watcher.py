"""Outputs, parameters and gradients of chosen layers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.debug.finding import WARNING, Finding
from neutral_train.debug.model_probe import ModelProbe, numpy_leaves, tree_to_numpy
from neutral_train.errors import UsageError
from neutral_train.utils.checks import listing, suggestion
from neutral_train.utils.text import table

Patterns = str | Iterable[str]

_DEAD_FRACTION = 0.99  # Of a layer's outputs that are zero.
_LARGEST_OUTPUT = 1e5
_LARGEST_GRADIENT = 1e3
_SMALLEST_GRADIENT = 1e-10
_SMALLEST_FRACTION = 1e-6  # Of the largest layer's gradient.


@contextmanager
def watch(model: Any, layers: Patterns = "*") -> Iterator["Watch"]:
    """Capture activations, parameters and gradients of chosen layers, in a `with` block.

    Each layer's latest output is kept as it runs. Parameters and gradients are read when the block
    ends. A hybridized Gluon net runs layer by layer inside it, and keeps its cached graphs.

    Args:
        model: A model of either framework.
        layers: A glob, or several, over the layers' paths or class names, such as "features.*" or
            "ReLU".

    Yields:
        The `Watch` that collects them.

    Raises:
        UsageError: A pattern matches no layer.

    Example:
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
        with nt.debug.watch(model) as watched:
            model(torch.rand(2, 4)).sum().backward()
        assert watched.outputs["1"].shape == (2, 8) and "0.weight" in watched.gradients
    """
    watched = Watch(model, layers)
    with watched._listening():
        yield watched
    watched._read_parameters()


class Watch:
    """What `watch` has captured, as NumPy copies. It prints as a table of statistics.

    Args:
        model: A model of either framework.
        layers: The patterns, as for `watch`.

    Attributes:
        outputs: Each watched layer's latest output, by its path.
        parameters: Those layers' parameters, by name.
        gradients: The gradients of those parameters that have one, by name.
    """

    def __init__(self, model: Any, layers: Patterns) -> None:
        self._probe = probe = ModelProbe(model)
        self._paths: set[str] = set()
        for pattern in [layers] if isinstance(layers, str) else layers:
            matches = [
                path
                for path in probe.layers
                if (path or len(probe.layers) == 1)
                and any(fnmatchcase(name, pattern) for name in (path, probe.type_of(path)))
            ]
            if not matches:
                names = [*filter(None, probe.layers), *map(probe.type_of, probe.layers)]
                raise UsageError(
                    f"The pattern {pattern!r} matches no layer.{suggestion(pattern, names)} The "
                    f"layers are {listing([path for path in probe.layers if path], 8)}."
                )
            self._paths.update(matches)
        self.outputs: dict[str, Any] = {}
        self.parameters: dict[str, NDArray[Any]] = {}
        self.gradients: dict[str, NDArray[Any]] = {}

    def _listening(self) -> AbstractContextManager[object]:
        def around(path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            if path in self._paths:  # Copied now, because the next layer may work in place.
                self.outputs[path] = tree_to_numpy(output)
            return output

        return self._probe.inspector.intercepting(around)

    def _read_parameters(self) -> None:
        probe, state = self._probe, self._probe.model.state()
        prefixes = tuple(f"{path}." if path else "" for path in self._paths)
        names = [n for n in probe.model.parameters() if n.startswith(prefixes) and n in state]
        gradients = probe.inspector.stored_gradients()
        self.parameters = {name: tree_to_numpy(state[name]) for name in names}
        self.gradients = {
            name: tree_to_numpy(gradients[name]) for name in names if name in gradients
        }

    def _arrays(self) -> Iterator[tuple[str, str, NDArray[Any]]]:
        outputs = {path: a for path, each in self.outputs.items() for a in numpy_leaves(each)[:1]}
        by_kind = {"output": outputs, "parameter": self.parameters, "gradient": self.gradients}
        for kind, named in by_kind.items():
            for name, values in named.items():
                if values.size:
                    yield kind, name or "model", values

    def statistics(self) -> dict[tuple[str, str], dict[str, float]]:
        """Summarise each captured array. Of a layer with several outputs, the first counts.

        Returns:
            For each key ("output", path), ("parameter", name) and ("gradient", name), a dict of
            "mean", "std", "largest" (the magnitude) and "zeros" (the fraction that is zero). A
            model with no layers inside has the path "model".
        """
        with np.errstate(all="ignore"):
            return {
                (kind, name): {
                    "mean": float(values.mean(dtype=np.float64)),
                    "std": float(values.std(dtype=np.float64)),
                    "largest": float(np.abs(values.astype(np.float64)).max()),
                    "zeros": float(np.mean(values == 0)),
                }
                for kind, name, values in self._arrays()
            }

    @property
    def findings(self) -> list[Finding]:
        """Signs of trouble: at most one each of "dead", "exploding" and "vanishing"."""
        stats = self.statistics()
        outputs = {name: each for (kind, name), each in stats.items() if kind == "output"}
        sizes = {
            name: each["largest"]
            for (kind, name), each in stats.items()
            if kind == "gradient" and self.gradients[name].ndim > 1  # A bias may have none.
        }
        # Upwards only: a mask is a large negative number.
        peaks = {name: float(a.max()) for kind, name, a in self._arrays() if kind == "output"}
        found = (self._dead(outputs), _exploding(peaks, sizes), _vanishing(sizes))
        return [finding for finding in found if finding is not None]

    def _dead(self, outputs: dict[str, dict[str, float]]) -> Finding | None:
        for path, stats in outputs.items():
            is_activation = path in self._paths and self._probe.describe(path).kind == "activation"
            if stats["zeros"] >= _DEAD_FRACTION and (is_activation or stats["zeros"] == 1):
                name = self._probe.name(path if path in self._paths else "")
                return Finding(
                    "dead",
                    WARNING,
                    f"T{name[1:]} is dead: {stats['zeros']:.0%} of its outputs "
                    "are zero. Lower the learning rate, check the bias before it, or use a leaky "
                    "activation.",
                )
        return None

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("", "", "Mean", "Std", "Largest", "Zeros")]
        for (kind, name), stats in self.statistics().items():
            numbers = (f"{stats[key]:.3g}" for key in ("mean", "std", "largest"))
            rows.append((kind, name, *numbers, f"{stats['zeros']:.0%}"))
        text = table(rows, right=range(2, 6))
        return "\n".join([text, *(finding.message for finding in self.findings)])


def _exploding(outputs: dict[str, float], gradients: dict[str, float]) -> Finding | None:
    sizes = [(f"output of {path!r}", each, _LARGEST_OUTPUT) for path, each in outputs.items()]
    sizes += [
        (f"gradient of {name}", size, _LARGEST_GRADIENT)
        for name, size in reversed(gradients.items())
    ]
    for what, size, limit in sizes:
        if limit < size < np.inf:  # What is not finite is a mask, or the guard's to report.
            message = f"The {what} is exploding: it reaches {size:.3g}."
            fix = (
                "Lower the learning rate or the initial weights, normalise, or pass clip_grad_norm."
            )
            return Finding("exploding", WARNING, f"{message} {fix}")
    return None


def _vanishing(gradients: dict[str, float]) -> Finding | None:
    largest = max(filter(np.isfinite, gradients.values()), default=0.0)
    limit = max(_SMALLEST_GRADIENT, _SMALLEST_FRACTION * min(largest, 1.0))
    if not (names := [name for name, size in gradients.items() if 0 < size < limit]):
        return None
    return Finding(
        "vanishing",
        WARNING,
        f"The gradient of {listing(names)} is vanishing: it reaches {gradients[names[0]]:.3g}, and "
        f"the largest {largest:.3g}. Use ReLU in place of saturating activations, normalisation or "
        "residual connections.",
    )
