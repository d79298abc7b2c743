"""Denoising by the higher-order SVD of stacks of similar patches."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.linalg import eigh
from pnp_sv.denoisers.classical.groups import filter_groups, match_patches, patches_of

_PATCH_SIDE = 8
# The settings of the search are heuristics.
_match = partial(match_patches, size=_PATCH_SIDE, stride=4, radius=16, count=32)


def hosvd(noisy: Tensor) -> Tensor:
    """Denoise a plane with σ = 1, by shrinking the core tensor of each stack of similar patches.

    Rajwade, Rangarajan and Banerjee, "Image Denoising Using the Higher Order SVD". Hard thresholds
    give a pilot estimate, which then sets the gains of a Wiener filter.
    """
    pilot = filter_groups(noisy, _PATCH_SIDE, _match(noisy), _hard_threshold)
    wiener = partial(_wiener_filter, patches_of(pilot, _PATCH_SIDE))
    return filter_groups(noisy, _PATCH_SIDE, _match(pilot), wiener)


def _hard_threshold(stacks: Tensor, groups: Tensor) -> Tensor:
    mean = stacks.mean((1, 2), keepdim=True)
    bases = _singular_bases(stacks - mean)
    universal_threshold = math.sqrt(2 * math.log(stacks[0].numel()))
    core = F.hardshrink(_project(stacks - mean, bases), universal_threshold)
    return mean + _project(core, [basis.mT for basis in bases])


def _wiener_filter(pilot_patches: Tensor, stacks: Tensor, groups: Tensor) -> Tensor:
    mean = stacks.mean((1, 2), keepdim=True)
    pilot = F.embedding(groups, pilot_patches) - mean
    bases = _singular_bases(pilot)
    power = _project(pilot, bases).square()
    core = _project(stacks - mean, bases) * power / (power + 1)
    return mean + _project(core, [basis.mT for basis in bases])


def _singular_bases(stacks: Tensor) -> list[Tensor]:
    """Each stack's singular vectors along its patches, along their rows and along their columns."""
    cubes = stacks.unflatten(2, (_PATCH_SIDE, _PATCH_SIDE))
    unfoldings = (cubes.movedim(axis, 1).flatten(2) for axis in (1, 2, 3))
    return [eigh(matrix @ matrix.mT)[1] for matrix in unfoldings]


def _project(stacks: Tensor, bases: list[Tensor]) -> Tensor:
    """The coefficients of each stack in its three ``bases``. Transposed bases give the inverse."""
    along_stack, along_rows, along_cols = bases
    kronecker = torch.einsum("gia,gjb->gijab", along_rows, along_cols).flatten(3).flatten(1, 2)
    return along_stack.mT @ stacks @ kronecker
