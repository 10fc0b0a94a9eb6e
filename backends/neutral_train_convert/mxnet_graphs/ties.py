"""Finds the outputs that depend on how `topk` breaks a tie, which is up to each framework."""

from typing import Any

import numpy as np


def heads_after_ties(nodes: list[Any], heads: list[Any], ranked: dict[int, Any]) -> list[bool]:
    """`ranked` holds the input of each `topk` node, by the node's number."""
    tied = [n for n, values in ranked.items() if _has_ties(nodes[n], values)]
    unsure = {(n, int(nodes[n]["attrs"].get("ret_typ") in ("both", "value"))) for n in tied}
    later: set[int] = set()
    for n, node in enumerate(nodes):
        if any(edge[0] in later or tuple(edge[:2]) in unsure for edge in node["inputs"]):
            later.add(n)
    return [head[0] in later or tuple(head[:2]) in unsure for head in heads]


def _has_ties(node: dict[str, Any], ranked: Any) -> bool:
    attributes = node["attrs"]
    ordered = np.sort(np.moveaxis(ranked, int(attributes.get("axis", -1)), -1).astype(np.float64))
    best = ordered if attributes.get("is_ascend") in ("True", "1") else ordered[..., ::-1]
    best = best[..., : k + 1] if (k := int(attributes.get("k", 1))) > 0 else best
    rounding = 100 * np.finfo(ranked.dtype).eps if ranked.dtype.kind == "f" else 0
    return bool((np.abs(np.diff(best)) <= rounding * np.abs(best[..., 1:])).any())
