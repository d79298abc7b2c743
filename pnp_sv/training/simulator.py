"""Batches of simulated measurements that are as untidy as real ones.

The probabilities and the ranges are heuristics.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pnp_sv.training.cameras import RandomCamera, random_mask
from pnp_sv.training.demosaicing import bayer_pattern
from pnp_sv.training.draws import Draws, choose
from pnp_sv.training.images import Patches
from pnp_sv.training.periodic import PeriodicGrid
from pnp_sv.training.random_psfs import (
    OVERSAMPLING,
    ImageOptics,
    VolumeOptics,
    on_sensor,
    pixel_transfer,
    sensor_transfer,
)
from pnp_sv.training.specimens import Specimens
from pnp_sv.training.volumes import ASPECTS

# For gray and for colour, the share of the scenes that are specimens, and not pictures.
_SPECIMEN_SHARES = {1: 0.48, 3: 0.18}
_EXACT_SPECIMEN_SHARE = 0.08
# Each picture is chosen from this many crops, in favour of the detailed ones.
_CANDIDATE_CROPS = 3
_MOSAIC_SHARE = 0.25
# The margin at each side, as a share of an image's side, with its probability.
_MARGINS = {0: 0.3, 0.05: 0.4, 0.1: 0.3}
# A volume's frame, its margin, the share of wide-field microscopes, and the probability of these.
_VOLUME_LAYOUTS = {
    ((24, 48, 48), (12, 16, 16), 0.7): 0.45,
    ((16, 48, 48), (16, 24, 24), 1.0): 0.25,
    ((28, 56, 56), (6, 8, 8), 0.1): 0.3,
}


@dataclass(frozen=True, kw_only=True)
class Recording:
    """A batch of measurements on a periodic ``grid``, of which a solver sees all but a ``margin``.

    The light is 0 where there is none, and the blurred image that a patch is from spans about 1.

    Attributes:
        truth: The scene, averaged over each pixel.
        blurred: The measurement ``y`` without its noise.
        transfer: The transfer function of the PSF that a solver is given.
        psf_error: The error that a solver assumes of that PSF. If it is 0, the PSF is exact.
        measured: The pixels that the sensor has.
        decimated: Whether those pixels form a coarser grid.
    """

    grid: PeriodicGrid
    margin: tuple[int, ...]
    truth: Tensor
    blurred: Tensor
    y: Tensor
    transfer: Tensor
    psf_error: Tensor
    camera: RandomCamera
    measured: Tensor
    decimated: Tensor
    is_mosaic: bool = False
    aspect: float = 1.0


class _PSFError(NamedTuple):
    """The error that a solver assumes, and the true one in the units of `random_psfs`."""

    assumed: Tensor
    actual: Tensor


@dataclass(frozen=True)
class ImageSimulator:
    """Records the pictures of these ``patches``, and these ``specimens``."""

    patches: Patches
    specimens: Specimens

    def record(
        self, rng: Generator, count: int, held_out: bool = False, exact: bool = False
    ) -> Recording:
        """An ``exact`` batch is like users' own simulations: mostly pictures, with known PSFs."""
        channels, side, device = self.patches.channels, self.patches.size, self.patches.device
        draws = Draws(rng, count, 2, device)
        grid, fine = (PeriodicGrid([n * side] * 2, device) for n in (1, OVERSAMPLING))
        share = _EXACT_SPECIMEN_SHARE if exact else _SPECIMEN_SHARES[channels]
        specimens = int(count * share + rng.random())
        is_specimen = (torch.arange(count, device=device) < specimens).view(draws.shape)

        error = _random_psf_error(draws, is_specimen, exact)
        optics = ImageOptics.draw(draws, is_specimen)
        true_fine_transfer = optics.with_error(draws, error.actual).transfer(fine)
        truths = (
            [self._pictures(rng, count - specimens, grid, held_out)] if specimens < count else []
        )
        if specimens:
            scenes = self.specimens.draw(
                rng, specimens, fine.shape, channels=channels, held_out=held_out
            )
            truths.insert(0, on_sensor(fine.filter(scenes, pixel_transfer(fine))))
        # The pictures were reduced to be sharp. At a real camera's own pixels, many are soft.
        soft = ~is_specimen & draws.chance(torch.where(error.actual > 0, 0.4, 0.07))
        truth = grid.smooth(torch.cat(truths), soft * draws.uniform(0.3, 1.3))
        blurred = grid.filter(truth, sensor_transfer(true_fine_transfer, fine, grid))
        if specimens:  # Detail within a pixel is aliased, unless the model is to be exact.
            aliased = on_sensor(fine.filter(scenes, true_fine_transfer[:specimens]))
            blurred[:specimens] = aliased.where(error.actual[:specimens] > 0, blurred[:specimens])

        recording = _expose(draws, grid, truth, blurred, error, is_specimen)
        margin = round(choose(rng, _MARGINS) * side)
        transfer = sensor_transfer(optics.transfer(fine), fine, grid)
        recording = replace(recording, margin=(margin, margin), transfer=transfer)
        if channels == 1 or exact:
            return recording
        if rng.random() < _MOSAIC_SHARE:
            measured = (bayer_pattern(truth) > 0).expand_as(truth)
            decimated = torch.zeros_like(is_specimen)
            return replace(recording, measured=measured, decimated=decimated, is_mosaic=True)
        return replace(recording, y=recording.camera.demosaiced(draws, recording.y))

    def _pictures(self, rng: Generator, count: int, grid: PeriodicGrid, held_out: bool) -> Tensor:
        """Pictures, some in linear light, some in deep shadow, and some with a grain."""
        if held_out:
            pictures = self.patches.draw_held_out(rng, count)
        else:
            pictures = self.patches.draw(rng, count, _CANDIDATE_CROPS)
        draws = Draws(rng, count, 2, pictures.device)
        pictures = pictures.clamp_min(0)
        linear = draws.chance(0.25) & (pictures.amax((1, 2, 3), keepdim=True) < 1.5)
        pictures = pictures ** (1 + 1.2 * linear)
        shadow = grid.random_field(draws, draws.uniform(0.08, 0.25) * grid.shape[0])
        darkness = draws.chance(0.06) * draws.uniform(1, 5)
        pictures = pictures * torch.exp(
            -darkness * torch.sigmoid(draws.log_uniform(1, 30) * shadow)
        )
        texture = grid.random_field(draws, draws.uniform(0, 1.3))
        return pictures * torch.exp(draws.chance(0.12) * draws.log_uniform(0.01, 0.2) * texture)


@dataclass(frozen=True)
class VolumeSimulator:
    """Records stacks of these ``specimens``."""

    specimens: Specimens
    device: torch.device

    def record(
        self, rng: Generator, count: int, held_out: bool = False, exact: bool = False
    ) -> Recording:
        frame, margin, wide_field = choose(rng, _VOLUME_LAYOUTS)
        aspect = ASPECTS[rng.choice(len(ASPECTS), p=[0.13, 0.22, 0.33, 0.2, 0.12])]
        draws = Draws(rng, count, 3, self.device)
        grid = PeriodicGrid(np.add(frame, 2 * np.array(margin)).tolist(), self.device)
        truth = self.specimens.draw(rng, count, grid.shape, aspect=aspect, held_out=held_out)
        # Many samples are thin, with nothing above or below them.
        distance = (grid.offsets[0] % grid.shape[0] - grid.shape[0] / 2 - draws.normal(2)).abs()
        slab = torch.sigmoid(draws.uniform(0.7, 3) * (draws.uniform(2, 14) - distance))
        truth = torch.where(draws.chance(0.35), truth * slab, truth)

        is_specimen = draws.chance(1)
        error = _random_psf_error(draws, is_specimen, exact)
        optics = VolumeOptics.draw(draws, aspect, wide_field)
        true_transfer = optics.with_error(draws, error.actual).transfer(grid, margin, aspect)
        recording = _expose(
            draws, grid, truth, grid.filter(truth, true_transfer), error, is_specimen
        )
        transfer = optics.transfer(grid, margin, aspect)
        measured = recording.measured | recording.decimated
        return replace(
            recording,
            margin=margin,
            transfer=transfer,
            aspect=aspect,
            measured=measured,
            decimated=~is_specimen,
        )


def _random_psf_error(draws: Draws, is_specimen: Tensor, exact: bool) -> _PSFError:
    """A solver takes a PSF as exact, as measured, as computed, or with a larger stated error.

    Users also simulate, so a PSF that is doubted may yet be exact.
    """
    exact_share = torch.where(is_specimen, 0.1, 0.3)
    _, measured, computed, stated = draws.one_of([exact_share, 0.63 - exact_share, 0.3, None])
    assumed = 0.04 * measured + 0.08 * computed + stated * draws.log_uniform(0.08, 0.3)
    assumed = assumed * (not exact)
    is_wrong = draws.chance(torch.where(is_specimen, 0.7, 0.45)) | stated
    actual = is_wrong * draws.uniform(0.2, 1.7) * (assumed / 0.08).sqrt()
    return _PSFError(assumed, actual.clamp_max(3))


def _expose(
    draws: Draws,
    grid: PeriodicGrid,
    truth: Tensor,
    blurred: Tensor,
    error: _PSFError,
    is_specimen: Tensor,
) -> Recording:
    """Scale the light, add a background, and record it. The caller sets the PSF and the margin."""
    item_axes = tuple(range(1, truth.ndim))
    extent = blurred.amax(item_axes, keepdim=True) - blurred.amin(item_axes, keepdim=True)
    # A picture is in its range already. The brightest part of a specimen is often elsewhere.
    brighter = 1 + draws.chance(0.5) * draws.log_uniform(0.1, 8)
    specimen_span = 1.1 * extent.clamp_min(0.01 if len(grid.shape) == 3 else 0.05) * brighter
    span = torch.where(is_specimen, specimen_span, extent.clamp_min(1) * draws.uniform(0.7, 1.2))
    background = draws.chance(0.6) * draws.log_uniform(1e-3, 1)
    truth, blurred = truth / span + background, (blurred / span + background).clamp_min(0)

    quiet, noisy, usual, _ = draws.one_of([torch.where(is_specimen, 0.02, 0.06), 0.03, 0.4, None])
    noise = torch.where(usual, draws.log_uniform(4e-3, 0.03), draws.log_uniform(2e-3, 0.1))
    noise = torch.where(quiet, draws.log_uniform(1e-4, 2e-3), noise)
    noise = torch.where(noisy, draws.uniform(0.1, 0.25), noise)
    counts_photons = draws.chance(torch.where(is_specimen, 0.85, 0.35))
    untidy = (error.actual > 0) | draws.chance(0.1)
    camera = RandomCamera.draw(draws, blurred, noise, counts_photons, untidy)
    measured, decimated = random_mask(draws, grid)
    return Recording(
        grid=grid,
        margin=(),
        truth=truth,
        blurred=blurred,
        y=camera.record(draws, grid, blurred),
        transfer=torch.ones_like(noise),
        psf_error=error.assumed,
        camera=camera,
        measured=measured,
        decimated=decimated,
    )
