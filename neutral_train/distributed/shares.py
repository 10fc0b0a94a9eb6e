"""Weighs the ranks' results by their shares of the samples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_shares: ContextVar[list[object] | None] = ContextVar("shares", default=None)


@contextmanager
def noting_shares() -> Iterator[list[object]]:
    """Collect each Loader that starts a pass inside, and gives only this rank's share."""
    shares: list[object] = []
    token = _shares.set(shares)
    try:
        yield shares
    finally:
        _shares.reset(token)


def note_share(loader: object) -> None:
    if (shares := _shares.get()) is not None:
        shares.append(loader)


def weighted_means(
    by_rank: Sequence[Mapping[str, float]], weights: Sequence[float]
) -> dict[str, float]:
    """Average each name over the ranks that have it. A value that they agree on keeps its bits."""
    means = {}
    for name in dict.fromkeys(name for values in by_rank for name in values):
        pairs = [(v[name], w) for v, w in zip(by_rank, weights, strict=True) if name in v]
        pairs = [pair for pair in pairs if pair[1]] or [(value, 1) for value, _ in pairs]
        if len({value for value, _ in pairs}) == 1:
            means[name] = pairs[0][0]
        else:
            means[name] = sum(v * w for v, w in pairs) / sum(w for _, w in pairs)
    return means
