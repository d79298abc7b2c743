"""Sparse coding in a dictionary that is learned from the noisy image itself."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.denoisers.classical.groups import assemble, patches_of

_SIZE, _ATOMS_EACH_WAY = 8, 16
_ROUNDS, _SAMPLES, _CHUNK = 6, 8192, 8192
# Coding stops once a patch's rms error is down to this many σ, or at this many atoms.
_TOLERANCE, _MOST_ATOMS = 1.15, 16


def ksvd(noisy: Tensor) -> Tensor:
    """Elad and Aharon, "Image Denoising via Sparse and Redundant Representations".

    The dictionary starts as an overcomplete DCT. Atoms are updated by one step of the power
    method, as in Rubinstein, Zibulevsky and Elad, "Efficient Implementation of the K-SVD".
    """
    patches = patches_of(noisy, _SIZE)
    means = patches.mean(1, keepdim=True)
    detail, atoms = patches - means, _cosines().to(noisy)
    busy = detail[_unfinished(detail)]
    for turn in range(_ROUNDS if len(busy) > 4 * len(atoms) else 0):
        _update(atoms, *pursue(atoms, busy[turn :: -(-len(busy) // _SAMPLES)]))
    left = torch.cat([pursue(atoms, part)[1] for part in detail.split(_CHUNK)])
    return assemble(patches - left, torch.ones_like(means), noisy.shape)


def pursue(atoms: Tensor, signals: Tensor) -> tuple[Tensor, Tensor]:
    """Orthogonal matching pursuit of all ``signals`` at once: their codes, and what is left."""
    codes, left = signals.new_zeros(len(signals), len(atoms)), signals.clone()
    active = torch.arange(len(signals), device=signals.device)
    chosen = active.new_empty(len(signals), 0)
    for count in range(1, _MOST_ATOMS + 1):
        going = _unfinished(left[active])
        active, chosen = active[going], chosen[going]
        if not len(active):
            break
        chosen = torch.cat([chosen, (left[active] @ atoms.T).abs().argmax(1, keepdim=True)], 1)
        used = F.embedding(chosen, atoms)
        gram = used @ used.mT + 1e-6 * torch.eye(count).to(atoms)
        weights = torch.linalg.solve(gram, (used * signals[active, None]).sum(2))
        left[active] = signals[active] - (weights[..., None] * used).sum(1)
        codes[active[:, None], chosen] = weights
    # What so many atoms cannot explain is not noise, and so stays in the image.
    excess = left[active].square().mean(1, keepdim=True).sqrt() / _TOLERANCE
    left[active] /= excess.clamp_min(1).square()
    return codes, left


def _unfinished(left: Tensor) -> Tensor:
    return left.square().mean(1) > _TOLERANCE**2


def _update(atoms: Tensor, codes: Tensor, left: Tensor) -> None:
    for atom, code in zip(atoms, codes.T.contiguous(), strict=True):
        if len(users := code.nonzero()[:, 0]) > 1:
            without = left[users].addr(code[users], atom)
            atom.copy_(F.normalize(code[users] @ without, dim=0))
            left[users] = without.addr(without @ atom, atom, alpha=-1)


def _cosines() -> Tensor:
    waves = torch.outer(torch.arange(_ATOMS_EACH_WAY), torch.arange(_SIZE))
    waves = torch.cos(waves * math.pi / _ATOMS_EACH_WAY)
    waves[1:] -= waves[1:].mean(1, keepdim=True)
    return F.normalize(torch.kron(waves, waves)[1:])
