"""Block matching: groups of similar patches, which together are nearly of low rank."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# A square cell with this many reference patches on a side shares one search window, and so one
# matrix product.
_CELL_SIDE = 4
# One call handles about this many values, which are few enough to stay in the processor's cache.
_CHUNK_VALUES = 2**20


def patches_of(plane: Tensor, size: int) -> Tensor:
    """Every ``size`` × ``size`` patch of a ``(H, W)`` plane, row by row, as ``(n, size²)``."""
    return plane.unfold(0, size, 1).unfold(1, size, 1).reshape(-1, size**2)


def average_patches(sums: Tensor, counts: Tensor, shape: torch.Size) -> Tensor:
    """The plane of this ``shape`` in which each pixel is the mean of all estimates that cover it.

    ``sums`` is ``(n, size²)``, and each row is the sum of ``counts`` estimates of that patch.
    """
    size = round(sums.shape[1] ** 0.5)
    counts = counts.view(1, 1, shape[0] - size + 1, -1)
    coverage = F.avg_pool2d(F.pad(counts, (size - 1,) * 4), size, 1, divisor_override=1)
    return (F.fold(sums.T[None], shape, size) / coverage)[0, 0]


@torch.no_grad()
def match_patches(plane: Tensor, *, size: int, stride: int, radius: int, count: int) -> Tensor:
    """Group every ``stride``-th patch with its nearest neighbours, in squared distance.

    Returns ``(groups, count)`` indices into `patches_of`, each row beginning with its reference
    patch. The search reaches at least ``radius`` pixels each way, and further at the border.
    """
    patches = patches_of(plane, size)
    down, across = (n - size + 1 for n in plane.shape)
    reference_rows, candidate_rows = _search_windows(down, stride, radius, plane.device)
    reference_cols, candidate_cols = _search_windows(across, stride, radius, plane.device)
    all_references = _flat_indices(reference_rows, reference_cols, across)
    all_candidates = _flat_indices(candidate_rows, candidate_cols, across)

    chunks = []
    cells_per_chunk = max(_CHUNK_VALUES // (all_candidates.shape[1] * size**2), 1)
    for references, candidates in zip(
        all_references.split(cells_per_chunk), all_candidates.split(cells_per_chunk), strict=True
    ):
        a, b = F.embedding(references, patches), F.embedding(candidates, patches)
        # Removing each cell's mean keeps the distances accurate in single precision.
        mean = a.mean((1, 2), keepdim=True)
        a, b = a - mean, b.sub_(mean)
        # ‖b‖² − 2 a·b ranks the candidates as ‖a − b‖² does.
        distances = b.square().sum(2)[:, None].baddbmm(a, b.mT, alpha=-2)
        distances.masked_fill_(references[..., None] == candidates[:, None], -torch.inf)
        nearest = distances.topk(min(count, candidates.shape[1]), largest=False).indices
        chunks.append(candidates.gather(1, nearest.flatten(1)).view(-1, nearest.shape[2]))
    groups = torch.cat(chunks)

    # Cells that overhang the border repeat its last reference, and those repeats are dropped.
    groups = groups[groups[:, 0].argsort(stable=True)]
    is_new = F.pad(groups[:, 0].diff(), (1, 0), value=1) > 0
    return groups[is_new]


def _search_windows(
    n: int, stride: int, radius: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The positions of each cell's references and candidates, along one axis of ``n`` patches."""
    count = -(-(n - 1) // stride) + 1
    numbers = torch.arange(count + -count % _CELL_SIDE, device=device).view(-1, _CELL_SIDE)
    references = (stride * numbers).clamp_max(n - 1)
    window = min(2 * radius + stride * (_CELL_SIDE - 1) + 1, n)
    starts = (references[:, :1] - radius).clamp(0, n - window)
    return references, starts + torch.arange(window, device=device)


def _flat_indices(rows: Tensor, cols: Tensor, across: int) -> Tensor:
    """The ``(cells, k²)`` patch indices of all 2-D cells, from each axis's ``(n, k)`` positions."""
    indices = rows[:, None, :, None] * across + cols[:, None]
    return indices.flatten(2).flatten(0, 1)


def filter_groups(
    plane: Tensor, size: int, groups: Tensor, denoise: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Denoise each group of patches, and average the results where they overlap.

    ``denoise(stacks, groups)`` gets ``(g, count, size²)`` patches and their ``(g, count)`` indices.
    """
    patches = patches_of(plane, size)
    sums = torch.zeros_like(patches)
    groups_per_chunk = max(_CHUNK_VALUES // (groups.shape[1] * size**2), 1)
    for chunk in groups.split(groups_per_chunk):
        denoised = denoise(F.embedding(chunk, patches), chunk)
        sums.index_add_(0, chunk.flatten(), denoised.flatten(0, 1))
    counts = groups.flatten().bincount(minlength=len(patches))
    return average_patches(sums, counts.to(plane), plane.shape)
