"""Box arithmetic, matching and non-maximum suppression. Boxes are x1, y1, x2, y2.

No shape here depends on a value, so all of it passes `torch.export`.
"""

import torch


def until_done(step, left: torch.Tensor, found: torch.Tensor) -> torch.Tensor:  # type: ignore[no-untyped-def]
    """Repeat `left, found = step(left, found)` while anything is left."""
    if torch.compiler.is_compiling():  # Called eagerly, this would compile first.
        _, found = torch.while_loop(lambda left, _: left.any(), step, (left, found))
        return found
    while left.any():
        left, found = step(left, found)
    return found


def to_corners(boxes: torch.Tensor) -> torch.Tensor:
    centres, sizes = boxes.chunk(2, dim=-1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def to_centres(boxes: torch.Tensor) -> torch.Tensor:
    starts, ends = boxes.chunk(2, dim=-1)
    return torch.cat([(starts + ends) / 2, ends - starts], dim=-1)


def pairwise_iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """From boxes (..., N, 4) and (..., M, 4) to (..., N, M). No gradient passes."""
    ax1, ay1, ax2, ay2 = first.detach().unsqueeze(-2).unbind(-1)
    bx1, by1, bx2, by2 = second.detach().movedim(-1, 0).contiguous().unsqueeze(-2)
    width = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0)
    shared = width * (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    return torch.where(shared > 0, shared / union, 0)


def box_iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The overlap of every box of `first` with every box of `second`."""
    overlaps = pairwise_iou(first.reshape(-1, 4), second.reshape(-1, 4))
    return overlaps.reshape(first.shape[:-1] + second.shape[:-1])


def box_decode(
    deltas: torch.Tensor,
    anchors: torch.Tensor,
    scales: tuple[float, ...] = (1, 1, 1, 1),
    clip: float = -1,
    corner_anchors: bool = True,
) -> torch.Tensor:
    """Move and stretch the anchors, and return corners. No gradient passes."""
    centres, sizes = (to_centres(anchors) if corner_anchors else anchors).chunk(2, -1)
    shifts, growth = (deltas * deltas.new_tensor(scales)).chunk(2, dim=-1)
    growth = growth.clamp(max=clip) if clip > 0 else growth
    moved = torch.cat([centres + shifts * sizes, growth.exp() * sizes], dim=-1)
    return to_corners(moved).detach()


def box_deltas(boxes: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
    """The shifts and log scales that take the anchors to the boxes."""
    centres, sizes = to_centres(boxes).chunk(2, dim=-1)
    origins, units = to_centres(anchors).chunk(2, dim=-1)
    return torch.cat([(centres - origins) / units, (sizes / units).log()], dim=-1)


def box_encode(
    samples: torch.Tensor,
    matches: torch.Tensor,
    anchors: torch.Tensor,
    boxes: torch.Tensor,
    means: torch.Tensor,
    stds: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each positive sample's target, and a mask of them. No gradient passes."""
    is_positive = (samples > 0.5).unsqueeze(-1).expand_as(anchors)
    matches = matches.long().clamp(0, boxes.shape[1] - 1)  # Others may have none.
    deltas = box_deltas(boxes.take_along_dim(matches.unsqueeze(-1), 1), anchors)
    targets = torch.where(is_positive, (deltas - means) / stds, 0)
    return targets.detach(), is_positive.to(targets.dtype)


def greedy_matches(
    scores: torch.Tensor, allowed: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pair rows and columns where that is allowed, best score first.

    Return each row's column and each column's row, or -1.
    """
    rows = torch.arange(scores.shape[-2], device=scores.device).unsqueeze(-1)
    columns = torch.arange(scores.shape[-1], device=scores.device)

    def pair_mutual_bests(
        left: torch.Tensor, pairs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        free = scores.where(left, -torch.inf)
        new = (
            left & (rows == free.argmax(-2, True)) & (columns == free.argmax(-1, True))
        )
        return left & ~new.any(-1, True) & ~new.any(-2, True), pairs | new

    scores = scores.detach()
    allowed = allowed.contiguous()
    pairs = until_done(pair_mutual_bests, allowed, torch.zeros_like(allowed))
    return (pairs * (columns + 1)).sum(-1) - 1, (pairs * (rows + 1)).sum(-2) - 1


def bipartite_matching(
    scores: torch.Tensor, threshold: float, ascending: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's column and each column's row, or -1."""
    if ascending:
        scores, threshold = -scores, -threshold
    columns, rows = greedy_matches(scores, scores > threshold)
    return columns.to(scores.dtype), rows.to(scores.dtype)


def suppress(
    boxes: torch.Tensor,
    is_valid: torch.Tensor,
    overlap: float,
    classes: torch.Tensor | None = None,
    inclusive: bool = False,
) -> torch.Tensor:
    """Non-maximum suppression of (batch, N, 4) boxes, best first. Mark those kept.

    Each step takes the next 64 undecided boxes, so memory grows with N, not N * N.
    """
    boxes = (
        boxes.detach().clone()
    )  # An exported loop may not read two views of a tensor.
    places = torch.arange(boxes.shape[1], device=boxes.device)

    def step(
        undecided: torch.Tensor, kept: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        best = undecided.byte().argsort(dim=1, descending=True, stable=True)[:, :64]
        iou = pairwise_iou(boxes.take_along_dim(best.unsqueeze(2), 1), boxes)
        covers = iou >= overlap if inclusive else iou > overlap
        covers = covers & (best.unsqueeze(2) < places)
        if classes is not None:
            covers = covers & (classes.gather(1, best)[..., None] == classes[:, None])
        is_open = undecided.gather(1, best)
        wins = is_open & ~(covers & is_open.unsqueeze(2)).any(1).gather(1, best)
        kept = kept | torch.zeros_like(kept).scatter(1, best, wins)
        return undecided & ~kept & ~(covers & wins.unsqueeze(2)).any(1), kept

    return until_done(step, is_valid.contiguous(), is_valid.new_zeros(is_valid.shape))


def move_to_front(rows: torch.Tensor, is_kept: torch.Tensor) -> torch.Tensor:
    """Put each image's kept rows first, in their order, and fill up with -1."""
    order = is_kept.byte().argsort(dim=1, descending=True, stable=True)
    return rows.where(is_kept.unsqueeze(2), -1).take_along_dim(order.unsqueeze(2), 1)


def box_nms(
    rows: torch.Tensor,
    overlap: float,
    least_score: float = 0,
    top_k: int = -1,
    box_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background: int = -1,
    across_classes: bool = False,
    centred: bool = False,
) -> torch.Tensor:
    """Sort each image's rows by score, drop overlapping boxes, and fill up with -1."""
    images = rows.reshape(-1, *rows.shape[-2:])
    is_valid = images[..., score_index] > least_score
    if id_index >= 0:
        is_valid = is_valid & (images[..., id_index] != background)
    scores = images[..., score_index].where(is_valid, -torch.inf)
    order = scores.argsort(dim=1, descending=True, stable=True)
    order = order if top_k < 0 else order[:, :top_k]
    best = images.take_along_dim(order.unsqueeze(2), 1)
    boxes = best[..., box_start : box_start + 4]
    boxes = to_corners(boxes) if centred else boxes
    classes = None if across_classes or id_index < 0 else best[..., id_index].long()
    is_kept = suppress(boxes, is_valid.gather(1, order), overlap, classes)
    rest = torch.full_like(images[:, best.shape[1] :], -1)
    return torch.cat([move_to_front(best, is_kept), rest], dim=1).view_as(rows)


def multibox_prior(
    x: torch.Tensor,
    sizes: tuple[float, ...],
    ratios: tuple[float, ...],
    steps: tuple[float, ...] | None = None,
    offsets: tuple[float, ...] = (0.5, 0.5),
) -> torch.Tensor:
    """SSD's anchors for a feature map: each size at the first ratio, then the rest."""
    height, width = x.shape[2:4]
    shapes = [(size, ratios[0]) for size in sizes] + [(sizes[0], r) for r in ratios[1:]]
    size, ratio = x.new_tensor(shapes).unbind(1)
    sides = torch.stack([size * height / width * ratio.sqrt(), size / ratio.sqrt()], 1)
    step_y, step_x = steps or (1 / height, 1 / width)
    ys = (torch.arange(height, device=x.device).to(x) + offsets[0]) * step_y
    xs = (torch.arange(width, device=x.device).to(x) + offsets[1]) * step_x
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2).reshape(-1, 1, 2)
    return torch.cat([centres - sides / 2, centres + sides / 2], 2).reshape(1, -1, 4)


def multibox_detection(
    probabilities: torch.Tensor,
    deltas: torch.Tensor,
    anchors: torch.Tensor,
    least_score: float = 0.01,
    overlap: float = 0.5,
    top_k: int = -1,
    across_classes: bool = False,
    clip: bool = True,
    variances: tuple[float, ...] = (0.1, 0.1, 0.2, 0.2),
) -> torch.Tensor:
    """SSD's rows of class, score and box. A row whose class is -1 is no detection."""
    scores, classes = probabilities.detach()[:, 1:].max(dim=1)
    boxes = box_decode(deltas.unflatten(1, (-1, 4)), anchors, variances)
    boxes = boxes.clamp(0, 1) if clip else boxes
    rows = torch.cat([torch.stack([classes.to(scores), scores], dim=2), boxes], dim=2)
    rows = move_to_front(rows, scores >= least_score)
    if not 0 < overlap <= 1:
        return rows
    order = rows[..., 1].argsort(dim=1, descending=True, stable=True)
    best = rows.take_along_dim((order[:, :top_k] if top_k > 0 else order)[..., None], 1)
    ids, rest = best[..., 0], rows[:, best.shape[1] :]
    groups = None if across_classes else ids
    is_kept = suppress(best[..., 2:], ids >= 0, overlap, groups, inclusive=True)
    ids = torch.cat([ids.where(is_kept, -1), torch.full_like(rest[..., 0], -1)], dim=1)
    return torch.cat([ids.unsqueeze(2), torch.cat([best, rest], dim=1)[..., 1:]], dim=2)


def multibox_target(
    anchors: torch.Tensor,
    labels: torch.Tensor,
    logits: torch.Tensor,
    overlap: float = 0.5,
    ignored: float = -1,
    negative_ratio: float = -1,
    negative_overlap: float = 0.5,
    variances: tuple[float, ...] = (0.1, 0.1, 0.2, 0.2),
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """SSD's box targets, their mask, and class targets, where 0 is the background.

    `labels` has rows of class and box, padded with -1. No gradient passes.
    """
    anchors, labels = anchors.detach(), labels.detach()
    is_real = (labels[..., 0] == -1).cumsum(1) == 0
    # Overlaps that are equal in float32 count as equal, and the first anchor wins.
    iou = pairwise_iou(anchors, labels[..., 1:5]).float().where(is_real[:, None], -1)
    matches, _ = greedy_matches(iou, iou > 1e-6)
    best_iou, nearest = iou.max(dim=2)
    is_positive = (matches >= 0) | (best_iou > overlap) if overlap > 0 else matches >= 0
    is_negative = ~is_positive & is_real[:, :1]
    if negative_ratio > 0:  # Keep those that look least like the background.
        is_negative = is_negative & (best_iou < negative_overlap)
        ease = logits.softmax(dim=1)[:, 0].float().where(is_negative, 2)
        rank = ease.argsort(dim=1, stable=True).argsort(dim=1)
        wanted = (is_positive.sum(1, keepdim=True) * negative_ratio).long()
        is_negative = is_negative & (rank < wanted)
    matched = labels.take_along_dim(matches.where(matches >= 0, nearest)[..., None], 1)
    deltas = box_deltas(matched[..., 1:5], anchors) / anchors.new_tensor(variances)
    mask = is_positive.unsqueeze(2).expand_as(deltas)
    classes = (matched[..., 0] + 1).where(is_positive, ignored).where(~is_negative, 0)
    return deltas.where(mask, 0).flatten(1), mask.to(deltas).flatten(1), classes


def proposal_anchors(
    x: torch.Tensor, stride: int, scales: tuple[float, ...], ratios: tuple[float, ...]
) -> torch.Tensor:
    """Faster R-CNN's anchors, as (height, width, anchors, 4). Ends are inclusive."""
    ratio = x.new_tensor(ratios)
    widths = ((stride * stride / ratio).floor().sqrt() + 0.5).floor()
    sides = torch.stack([widths, (widths * ratio + 0.5).floor()], dim=1)
    halves = ((sides[:, None] * x.new_tensor(scales)[:, None]).flatten(0, 1) - 1) / 2
    ys, xs = (torch.arange(n, device=x.device).to(x) * stride for n in x.shape[2:])
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2) + (stride - 1) / 2
    return torch.cat([centres[:, :, None] - halves, centres[:, :, None] + halves], 3)


def proposals(
    probabilities: torch.Tensor,
    deltas: torch.Tensor,
    image_info: torch.Tensor,
    stride: int = 16,
    scales: tuple[float, ...] = (4, 8, 16, 32),
    ratios: tuple[float, ...] = (0.5, 1, 2),
    least_size: int = 16,
    top_k: int = 6000,
    overlap: float = 0.7,
    count: int = 300,
    corner_deltas: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `count` rows of image number and box for each image, and their scores.

    `image_info` has each image's height, width and scale. No gradient passes.
    """
    anchors = proposal_anchors(deltas, stride, scales, ratios)
    scores = probabilities.detach().chunk(2, dim=1)[1].permute(0, 2, 3, 1)
    deltas = deltas.detach().permute(0, 2, 3, 1).unflatten(3, (-1, 4))
    ends = deltas.new_tensor([0, 0, 1, 1])  # Makes a box's ends exclusive.
    if corner_deltas:
        boxes = anchors + deltas
    else:
        boxes = box_decode(deltas, anchors + ends) - ends
    height, width, scale = image_info.detach().T[..., None, None, None]
    boxes = boxes.minimum(torch.stack([width, height] * 2, dim=4) - 1).clamp(min=0)

    # Boxes that are too small, or lie on an image's padding, come last.
    least = (least_size * scale).unsqueeze(4)
    is_small = (boxes[..., 2:] - boxes[..., :2] + 1 < least).any(4)
    boxes = boxes + is_small.unsqueeze(4) * least * (ends - 0.5)
    ys, xs = (torch.arange(n, device=scores.device) for n in scores.shape[1:3])
    is_padding = (ys[:, None, None] >= height // stride) | (
        xs[:, None] >= width // stride
    )
    scores = scores.masked_fill(is_small | is_padding, -1)

    rows = torch.cat([boxes, scores.unsqueeze(4)], dim=4).flatten(1, 3)
    order = rows[..., 4].argsort(dim=1, descending=True, stable=True)
    rows = rows.take_along_dim((order[:, :top_k] if top_k > 0 else order)[..., None], 1)
    is_valid = torch.ones_like(rows[..., 4], dtype=torch.bool)
    is_kept = suppress(rows[..., :4] + ends, is_valid, overlap)
    # Too few are filled up with repeats.
    places = torch.arange(count, device=rows.device) % is_kept.sum(1, keepdim=True)
    rows = move_to_front(rows, is_kept).take_along_dim(places.unsqueeze(2), 1)
    images = torch.arange(rows.shape[0], device=rows.device)[:, None].expand_as(places)
    rows = torch.cat([images.unsqueeze(2).to(rows), rows], dim=2).flatten(0, 1)
    return rows[:, :5], rows[:, 5:]
