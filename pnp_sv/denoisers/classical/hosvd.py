"""The higher-order SVD of stacks of similar patches."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.linalg import eigh
from pnp_sv.denoisers.classical.groups import filter_groups, match, patches_of

_SIZE, _SEARCH = 8, {"stride": 4, "radius": 16, "count": 32}


def hosvd(noisy: Tensor) -> Tensor:
    """Rajwade, Rangarajan and Banerjee, "Image Denoising Using the Higher Order SVD".

    Each stack's core tensor is thresholded. The result then guides a Wiener filter of the cores.
    """

    def threshold(stacks: Tensor, groups: Tensor) -> Tensor:
        level = stacks.mean((1, 2), keepdim=True)
        bases, limit = _bases(stacks - level), math.sqrt(2 * math.log(stacks[0].numel()))
        core = F.hardshrink(_product(stacks - level, bases), limit)
        return level + _product(core, [basis.mT for basis in bases])

    def wiener(stacks: Tensor, groups: Tensor) -> Tensor:
        level = stacks.mean((1, 2), keepdim=True)
        bases = _bases(clean := F.embedding(groups, guides) - level)
        power = _product(clean, bases).square()
        core = _product(stacks - level, bases) * power / (power + 1)
        return level + _product(core, [basis.mT for basis in bases])

    guide = filter_groups(noisy, _SIZE, match(noisy, size=_SIZE, **_SEARCH), threshold)
    guides = patches_of(guide, _SIZE)
    return filter_groups(noisy, _SIZE, match(guide, size=_SIZE, **_SEARCH), wiener)


def _bases(stacks: Tensor) -> list[Tensor]:
    """The singular vectors along the stack, the rows and the columns."""
    cubes = stacks.unflatten(2, (_SIZE, _SIZE))
    unfoldings = (cubes.movedim(axis, 1).flatten(2) for axis in (1, 2, 3))
    return [eigh(matrix @ matrix.mT)[1] for matrix in unfoldings]


def _product(stacks: Tensor, bases: list[Tensor]) -> Tensor:
    along, rows, cols = bases
    return along.mT @ stacks @ torch.einsum("gia,gjb->gijab", rows, cols).flatten(3).flatten(1, 2)
