"""Box decoding and non-maximum suppression."""

import torch


def box_decode(
    deltas: torch.Tensor,
    anchors: torch.Tensor,
    scales: tuple[float, ...],
    clip: float,
    corner_anchors: bool,
) -> torch.Tensor:
    """Move and stretch the anchors, and return corners. No gradient passes."""
    centres, sizes = anchors.chunk(2, dim=-1)
    if corner_anchors:
        centres, sizes = (centres + sizes) / 2, sizes - centres
    shifts, growth = (deltas * deltas.new_tensor(scales)).chunk(2, dim=-1)
    centres = centres + shifts * sizes
    halves = (growth.clamp(max=clip) if clip > 0 else growth).exp() * sizes / 2
    return torch.cat([centres - halves, centres + halves], dim=-1).detach()


def box_nms(
    rows: torch.Tensor,
    overlap: float,
    least_score: float,
    top_k: int,
    box_start: int,
    score_index: int,
    id_index: int,
    background: int,
    across_classes: bool,
) -> torch.Tensor:
    """Sort each image's rows by score, drop overlapping boxes, and fill up with -1."""
    results = []
    for image in rows.reshape(-1, *rows.shape[-2:]):
        is_valid = image[:, score_index] > least_score
        if id_index >= 0:
            is_valid &= image[:, id_index].long() != background
        best = image[is_valid]
        order = best[:, score_index].argsort(descending=True, stable=True)
        best = best[order if top_k < 0 else order[:top_k]]
        starts, ends = best.detach()[:, box_start : box_start + 4].chunk(2, dim=1)
        areas = (ends - starts).clamp(min=0).prod(1)
        is_kept = torch.ones_like(areas, dtype=torch.bool)
        for n in range(len(best)):
            rest = slice(n + 1, None)
            sides = ends[n].minimum(ends[rest]) - starts[n].maximum(starts[rest])
            shared = sides.clamp(min=0).prod(1)
            covers = shared / (areas[n] + areas[rest] - shared) > overlap
            if id_index >= 0 and not across_classes:
                covers &= best[rest, id_index].long() == best[n, id_index].long()
            is_kept[rest] &= ~(covers & is_kept[n])
        kept = best[is_kept]
        results.append(torch.cat([kept, torch.full_like(image[len(kept) :], -1)]))
    return torch.stack(results).view_as(rows)
