"""Layers are compared one by one, uncompiled. This checks that compiling changes nothing."""

from neutral_train.parity.measure import worst_error
from neutral_train.parity.reference import ForwardPass, Weights
from neutral_train.parity.report import Divergence
from neutral_train.parity.runner import ModelRunner
from neutral_train.parity.tolerances import TOLERANCES, above_noise
from neutral_train.utils.text import cause_line


def compiled_divergence(
    runner: ModelRunner, weights: Weights, passes: list[ForwardPass], side: str
) -> Divergence | None:
    paths = runner.probe.inspector.compiled_paths()

    def outermost(within: str | None) -> list[str]:
        inner = [p for p in paths if within is None or _is_inside(p, within)]
        return [path for path in inner if not any(_is_inside(path, other) for other in inner)]

    for forward_pass in passes if paths else ():
        runner.probe.load(weights)
        eager = runner.outputs(forward_pass.mode)
        tolerance = above_noise(TOLERANCES[runner.float_type].output, forward_pass.noise_floor)
        culprit, candidates = None, outermost(None)
        while candidates:  # Down to the smallest block that shows it.
            path = candidates.pop(0)
            try:
                distance = worst_error(eager, runner.outputs(forward_pass.mode, path))
                how = "gives other values"
            except Exception as error:
                distance, how = float("inf"), f"raises {cause_line(error)!r}"
            if distance > tolerance:
                culprit, candidates = (path, distance, how), outermost(path)
        if culprit is not None:
            path, distance, how = culprit
            cause = (
                f"In {side}, {runner.probe.name(path)} {how} once it is hybridized or compiled. "
                "Look there for Python code that depends on values, shapes or F."
            )
            return Divergence(path, path, "compiled", distance, cause, forward_pass.mode)
    return None


def _is_inside(path: str, parent: str) -> bool:
    return path != parent and (not parent or path.startswith(f"{parent}."))
