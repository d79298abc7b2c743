"""Groups of similar patches, which together are nearly of low rank."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# Reference patches, each way, that share one search window and so one matrix product.
_CELL = 4
# Numbers handled in one call, few enough to stay in cache.
_CHUNK = 2**20


def patches_of(plane: Tensor, size: int) -> Tensor:
    """Every ``size`` × ``size`` patch of a ``(H, W)`` plane, row by row, as ``(n, size²)``."""
    return plane.unfold(0, size, 1).unfold(1, size, 1).reshape(-1, size**2)


def assemble(sums: Tensor, counts: Tensor, shape: torch.Size) -> Tensor:
    """The plane that averages its patches. ``sums`` adds ``counts`` estimates of each patch."""
    size = round(sums.shape[1] ** 0.5)
    counts = counts.view(1, 1, shape[0] - size + 1, -1)
    cover = F.avg_pool2d(F.pad(counts, (size - 1,) * 4), size, 1, divisor_override=1)
    return (F.fold(sums.T[None], shape, size) / cover)[0, 0]


@torch.no_grad()
def match(plane: Tensor, *, size: int, stride: int, radius: int, count: int) -> Tensor:
    """For every ``stride``-th patch, itself and then its nearest, as rows of `patches_of`.

    The search reaches at least ``radius`` pixels each way, and further where it meets the border.
    """
    patches, extent = patches_of(plane, size), [n - size + 1 for n in plane.shape]
    axes = [_cells(n, stride, radius, plane.device) for n in extent]
    references, candidates = (
        (rows[:, None, :, None] * extent[1] + cols[:, None]).flatten(2).flatten(0, 1)
        for rows, cols in zip(*axes, strict=True)
    )
    groups, step = [], max(_CHUNK // (candidates.shape[1] * size**2), 1)
    for own, near in zip(references.split(step), candidates.split(step), strict=True):
        a, b = F.embedding(own, patches), F.embedding(near, patches)
        level = a.mean((1, 2), keepdim=True)  # Taken off, for single precision's sake.
        a, b = a - level, b.sub_(level)
        distances = b.square().sum(2)[:, None].baddbmm(a, b.mT, alpha=-2)
        distances.masked_fill_(own[..., None] == near[:, None], -torch.inf)
        nearest = distances.topk(min(count, near.shape[1]), largest=False).indices
        groups.append(near.gather(1, nearest.flatten(1)).view(-1, nearest.shape[2]))
    found = torch.cat(groups)
    # Cells that overhang the border repeat its last reference.
    order = found[:, 0].argsort(stable=True)
    return found[order[F.pad(found[order, 0].diff(), (1, 0), value=1) > 0]]


def _cells(n: int, stride: int, radius: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Along one axis of ``n`` patches: each cell's references, and its candidates."""
    count = -(-(n - 1) // stride) + 1
    places = torch.arange(count + -count % _CELL, device=device).view(-1, _CELL)
    references = (stride * places).clamp_max(n - 1)
    span = min(2 * radius + stride * (_CELL - 1) + 1, n)
    first = (references[:, :1] - radius).clamp(0, n - span)
    return references, first + torch.arange(span, device=device)


def filter_groups(
    plane: Tensor, size: int, groups: Tensor, change: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Replace each ``(count, size²)`` stack by ``change(stacks, groups)``, and average overlaps."""
    patches = patches_of(plane, size)
    sums = torch.zeros_like(patches)
    for part in groups.split(max(_CHUNK // (groups.shape[1] * size**2), 1)):
        sums.index_add_(0, part.flatten(), change(F.embedding(part, patches), part).flatten(0, 1))
    counts = groups.flatten().bincount(minlength=len(patches))
    return assemble(sums, counts.to(plane), plane.shape)
