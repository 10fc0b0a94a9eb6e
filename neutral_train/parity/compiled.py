"""Layers are compared one by one, uncompiled. This checks that compiling changes nothing."""

from neutral_train.parity.evidence import Pass, Weights
from neutral_train.parity.measure import LIMITS, allowed, worst_error
from neutral_train.parity.report import Divergence
from neutral_train.parity.subject import Subject
from neutral_train.utils.text import cause_line


def compiled_divergence(
    subject: Subject, weights: Weights, passes: list[Pass], side: str
) -> Divergence | None:
    paths = subject.look.inspector.compiled_paths()

    def outermost(within: str | None) -> list[str]:
        inner = [p for p in paths if within is None or _is_inside(p, within)]
        return [path for path in inner if not any(_is_inside(path, other) for other in inner)]

    for found in passes if paths else ():
        subject.look.load(weights)
        eager, limit = (
            subject.outputs(found.mode),
            allowed(LIMITS[subject.float_type].output, found.floor),
        )
        culprit, candidates = None, outermost(None)
        while candidates:  # Down to the smallest block that shows it.
            path = candidates.pop(0)
            try:
                distance, how = (
                    worst_error(eager, subject.outputs(found.mode, path)),
                    "gives other values",
                )
            except Exception as error:
                distance, how = float("inf"), f"raises {cause_line(error)!r}"
            if distance > limit:
                culprit, candidates = (path, distance, how), outermost(path)
        if culprit is not None:
            path, distance, how = culprit
            cause = (
                f"In {side}, {subject.look.name(path)} {how} once it is hybridized or compiled. "
                "Look there for Python code that depends on values, shapes or F."
            )
            return Divergence(path, path, "compiled", distance, cause, found.mode)
    return None


def _is_inside(path: str, parent: str) -> bool:
    return path != parent and (not parent or path.startswith(f"{parent}."))
