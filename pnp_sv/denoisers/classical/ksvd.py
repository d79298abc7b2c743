"""Denoising by sparse coding, in a dictionary that is learned from the noisy image itself."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.denoisers.classical.groups import average_patches, patches_of

# As in Elad and Aharon, patches are 8×8, the first dictionary has 16×16 cosines, and coding stops
# once a patch's rms residual is down to 1.15 σ.
_PATCH_SIDE, _FREQUENCIES, _TOLERANCE = 8, 16, 1.15
# These limits are heuristics, which bound the time and the memory.
_MAX_ATOMS_PER_PATCH = 16
_TRAINING_ROUNDS, _MAX_TRAINING_PATCHES = 6, 8192
_MIN_PATCHES_PER_ATOM = 4
_CHUNK_PATCHES = 8192


def ksvd(noisy: Tensor) -> Tensor:
    """Denoise a plane with σ = 1, by K-SVD.

    Elad and Aharon, "Image Denoising via Sparse and Redundant Representations". The dictionary
    starts as an overcomplete DCT. Atoms are updated by one step of the power method, as in
    Rubinstein, Zibulevsky and Elad, "Efficient Implementation of the K-SVD".
    """
    patches = patches_of(noisy, _PATCH_SIDE)
    means = patches.mean(1, keepdim=True)
    centred = patches - means
    atoms = _overcomplete_dct().to(noisy)
    textured = centred[_above_noise(centred)]
    if len(textured) > _MIN_PATCHES_PER_ATOM * len(atoms):
        stride = math.ceil(len(textured) / _MAX_TRAINING_PATCHES)
        for first in range(_TRAINING_ROUNDS):
            codes, residuals = matching_pursuit(atoms, textured[first::stride])
            _update_atoms(atoms, codes, residuals)
    noise = torch.cat([matching_pursuit(atoms, part)[1] for part in centred.split(_CHUNK_PATCHES)])
    return average_patches(patches - noise, torch.ones_like(means), noisy.shape)


def matching_pursuit(atoms: Tensor, signals: Tensor) -> tuple[Tensor, Tensor]:
    """Orthogonal matching pursuit of ``(n, d)`` signals in ``(k, d)`` atoms.

    Returns the ``(n, k)`` codes and the ``(n, d)`` residuals.
    """
    codes = signals.new_zeros(len(signals), len(atoms))
    residuals = signals.clone()
    active = torch.arange(len(signals), device=signals.device)
    support = active.new_empty(len(signals), 0)
    for count in range(1, _MAX_ATOMS_PER_PATCH + 1):
        unfinished = _above_noise(residuals[active])
        active, support = active[unfinished], support[unfinished]
        if not len(active):
            break
        best_atom = (residuals[active] @ atoms.T).abs().argmax(1, keepdim=True)
        support = torch.cat([support, best_atom], 1)
        chosen = F.embedding(support, atoms)
        gram = chosen @ chosen.mT + 1e-6 * torch.eye(count).to(atoms)
        weights = torch.linalg.solve(gram, (chosen * signals[active, None]).sum(2))
        residuals[active] = signals[active] - (weights[..., None] * chosen).sum(1)
        codes[active[:, None], support] = weights
    # A residual that is still above the noise is partly signal, so only its noise's share counts.
    excess = residuals[active].square().mean(1, keepdim=True).sqrt() / _TOLERANCE
    residuals[active] /= excess.clamp_min(1).square()
    return codes, residuals


def _above_noise(patches: Tensor) -> Tensor:
    return patches.square().mean(1) > _TOLERANCE**2


def _update_atoms(atoms: Tensor, codes: Tensor, residuals: Tensor) -> None:
    """Refit each atom in turn to the patches that use it. Atoms and residuals change in place."""
    for atom, code in zip(atoms, codes.T.contiguous(), strict=True):
        users = code.nonzero()[:, 0]
        if len(users) > 1:
            without_atom = residuals[users].addr(code[users], atom)
            atom.copy_(F.normalize(code[users] @ without_atom, dim=0))
            residuals[users] = without_atom.addr(without_atom @ atom, atom, alpha=-1)


def _overcomplete_dct() -> Tensor:
    """The ``(255, 64)`` products of cosines, of unit norm, without the constant one."""
    phases = torch.outer(torch.arange(_FREQUENCIES), torch.arange(_PATCH_SIDE))
    cosines = torch.cos(phases * math.pi / _FREQUENCIES)
    cosines[1:] -= cosines[1:].mean(1, keepdim=True)
    return F.normalize(torch.kron(cosines, cosines)[1:])
