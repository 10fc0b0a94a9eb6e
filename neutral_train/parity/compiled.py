"""Layers are compared one by one, uncompiled. This checks that compiling changes nothing."""

from collections import defaultdict

from neutral_train.debug.model_probe import ancestors
from neutral_train.parity.measure import worst_error
from neutral_train.parity.reference import ForwardPass, Weights
from neutral_train.parity.report import Divergence
from neutral_train.parity.runner import ModelRunner
from neutral_train.parity.tolerances import TOLERANCES, above_noise
from neutral_train.utils.text import cause_line


def compiled_divergence(
    runner: ModelRunner, weights: Weights, passes: list[ForwardPass], side: str
) -> Divergence | None:
    inside = _outermost_inside(runner.probe.inspector.compiled_paths())

    def difference(paths: list[str]) -> tuple[float, str] | None:
        try:
            distance = worst_error(eager, runner.outputs(forward_pass.mode, paths))
        except Exception as error:
            return float("inf"), f"raises {cause_line(error)!r}"
        return (distance, "gives other values") if distance > tolerance else None

    for forward_pass in passes if inside else ():
        runner.probe.load(weights)
        eager = runner.outputs(forward_pass.mode)
        tolerance = above_noise(TOLERANCES[runner.float_type].output, forward_pass.noise_floor)
        culprit, candidates = None, list(inside[None] if difference(inside[None]) else ())
        while candidates:  # Down to the smallest block that shows it.
            if found := difference([path := candidates.pop(0)]):
                culprit, candidates = (path, *found), list(inside[path])
        if culprit is not None:
            path, distance, how = culprit
            cause = (
                f"In {side}, {runner.probe.name(path)} {how} once it is hybridized or compiled. "
                "Look there for Python code that depends on values, shapes or F."
            )
            return Divergence(path, path, "compiled", distance, cause, forward_pass.mode)
    return None


def _outermost_inside(paths: list[str]) -> dict[str | None, list[str]]:
    """Group the paths by the nearest other one that holds them, or None."""
    known, groups = set(paths), defaultdict(list)
    for path in paths:
        groups[next((each for each in ancestors(path) if each in known), None)].append(path)
    return groups
