"""Which pixels of a picture can be trusted. Every calibration from single pictures starts here.

`screen` finds the pixels that are missing, excluded or saturated. Each method then takes the one
further step that it needs:

- Beads are nearly as small as hot pixels, so `repair_hot_pixels` must find those beforehand.
- A blind estimate looks for the sharpest outlines, so `nan_at_bad_pixels` also hides the regions
  that software filled in.
- A chart needs neither step, because its fit gives outliers a low weight.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from pnp_sv.base.inpainting import inpaint
from pnp_sv.physics import Mosaic, ShiftVaryingBlur
from pnp_sv.physics.model import forward_model
from pnp_sv.physics.mosaic import pattern_masks, repeat_tile
from pnp_sv.sensor import PoissonGaussian, estimate_noise
from pnp_sv.sensor.clipping import clipping_level
from pnp_sv.sensor.defects import blank_pixels, fault_scores, find_faults

# A pixel is hot if it stands out more than the PSF allows, but the PSF is not known yet. This very
# narrow PSF stands in for it (a heuristic), so that no real source is taken for a hot pixel.
_NARROWEST_PSF = np.outer([1, 4, 1], [1, 4, 1])
# Filled-in regions are sought only if this fraction of the pixels has the lowest value (heuristic).
_MIN_FILLED_FRACTION = 0.005


@dataclass(frozen=True)
class Picture:
    """A picture and the state of its pixels. Each array but the last is ``(C, *space)``.

    A raw frame of a colour camera has three channels. Each holds the whole frame, and ``sites``
    tells which of its pixels have that channel's colour.

    Attributes:
        values: The pixels as they were given.
        present: Where the value is finite and the user has not excluded it.
        sites: Where the sensor has a pixel of the channel's colour.
        mosaic: The pattern of the colour filter, if this is a raw frame.
        saturation: For each channel, the level at which it saturates, or infinity.
    """

    values: np.ndarray
    present: np.ndarray
    sites: np.ndarray
    mosaic: str | None
    saturation: np.ndarray

    @property
    def measured(self) -> np.ndarray:
        """Where a channel has a measurement, saturated or not."""
        return self.present & self.sites

    @property
    def saturated(self) -> np.ndarray:
        levels = self.saturation.reshape(-1, *[1] * (self.values.ndim - 1))
        return self.measured & (self.values >= levels)


def screen(
    image: np.ndarray,
    *,
    exclude: np.ndarray | None = None,
    saturation: float | None = None,
    mosaic: str | None = None,
    saturation_per_colour: bool = False,
) -> Picture:
    """Find the missing and the saturated pixels of a ``(C, *space)`` image of floats.

    Args:
        exclude: A mask over ``space`` that is True at the pixels to leave out.
        saturation: The level at which pixels saturate. By default each channel's level is detected
            from the pile of pixels at its largest value.
        mosaic: The pattern of the colour filter, if ``image`` is one ``(1, H, W)`` raw frame.
        saturation_per_colour: Detect a level for each colour of a raw frame, and not one for all.
    """
    present = np.isfinite(image)
    if exclude is not None:
        present &= ~exclude
    if mosaic is None:
        sites = np.broadcast_to(True, image.shape)
    else:
        sites = repeat_tile(pattern_masks(mosaic), image.shape[1:])
    values = np.broadcast_to(image, sites.shape)

    if saturation is not None:
        levels = [saturation]
    elif saturation_per_colour:
        levels = _clipping_levels(values, present & sites)
    else:
        levels = _clipping_levels(image, present)
    return Picture(
        values=values,
        present=np.broadcast_to(present, sites.shape),
        sites=sites,
        mosaic=mosaic,
        saturation=np.broadcast_to(np.array(levels, image.dtype), len(sites)),
    )


def _clipping_levels(channels: np.ndarray, masks: np.ndarray) -> list[float]:
    return [clipping_level(values[mask]) for values, mask in zip(channels, masks, strict=True)]


def nan_at_bad_pixels(picture: Picture) -> np.ndarray:
    """The ``(C, *space)`` values, with NaN where they are missing, saturated or filled in.

    The outline of a saturated or filled-in region is sharper than any lens could make it.
    """
    measured = picture.measured
    values = np.where(measured, picture.values, np.nan)
    for channel, mask in zip(values[:, None], measured[:, None], strict=True):
        if not mask.any():
            continue
        darkest = channel == channel[mask].min()
        if darkest.mean() > _MIN_FILLED_FRACTION:
            channel[darkest & blank_pixels(channel, mask)] = np.nan
    values[picture.saturated] = np.nan
    return values


@dataclass(frozen=True)
class RepairedChannel:
    """One channel of a `Picture`, with a finite value at every pixel.

    Attributes:
        values: The pixels. Those that are hot, missing or of another colour hold a guess.
        sites: Where the sensor has a pixel of this colour.
        missing: The sites that have no measurement.
        saturated: The sites that are saturated and not hot.
        hot: The ``(H, W)`` mask of hot pixels. In a stack, it applies to every plane.
        noise: The camera's noise, fitted to the picture.
    """

    values: np.ndarray
    sites: np.ndarray
    missing: np.ndarray
    saturated: np.ndarray
    hot: np.ndarray
    noise: PoissonGaussian

    @property
    def valid(self) -> np.ndarray:
        """False at the missing, saturated and hot pixels."""
        return ~(self.missing | self.saturated | self.hot)


# What repairing a channel gives: its values, its mask of hot pixels, and its noise.
_Repair = tuple[np.ndarray, np.ndarray, PoissonGaussian]


def repair_hot_pixels(picture: Picture) -> list[RepairedChannel]:
    """Replace the hot pixels of each channel from their neighbours, and measure its noise."""
    if picture.mosaic is not None:
        repairs = _repair_mosaic(picture, picture.mosaic)
    else:
        repair = _repair_plane if picture.values.ndim == 3 else _repair_stack
        repairs = list(map(repair, picture.values, picture.present))
    saturated = picture.saturated
    return [
        RepairedChannel(
            values=values,
            sites=picture.sites[channel],
            missing=picture.sites[channel] & ~picture.present[channel],
            saturated=saturated[channel] & ~hot,
            hot=hot,
            noise=noise,
        )
        for channel, (values, hot, noise) in enumerate(repairs)
    ]


def _repair_plane(plane: np.ndarray, present: np.ndarray) -> _Repair:
    noise = estimate_noise(np.where(present, plane, np.nan)[None])
    plane = np.where(present, plane, np.median(plane[present]))
    hot = _hot_pixels(plane)
    squares = sliding_window_view(np.pad(plane, 1, "edge"), (3, 3))[hot]
    plane[hot] = np.median(squares.reshape(-1, 9), 1)
    return plane, hot, noise


def _repair_stack(stack: np.ndarray, present: np.ndarray) -> _Repair:
    stack = np.where(present, stack, np.median(stack[present]))
    # The plane with the most contrast shows best how the noise grows with the light.
    in_focus = stack.var((1, 2)).argmax()
    noise = estimate_noise(stack[None, in_focus].astype(float))

    # A hot pixel is in every plane, and a cosmic ray in one. Either spoils its whole column.
    hot = _hot_pixels(stack.mean(0)) | _hot_pixels(stack.max(0))
    # Only the hot columns get a 3×3 median, since filtering the whole stack would be slow.
    rows, cols = np.nonzero(hot)
    down, across = np.mgrid[-1:2, -1:2].reshape(2, 9)
    near_rows = (rows[:, None] + down).clip(0, hot.shape[0] - 1)
    near_cols = (cols[:, None] + across).clip(0, hot.shape[1] - 1)
    stack[:, rows, cols] = np.median(stack[:, near_rows, near_cols], 2)
    return stack, hot, noise


def _repair_mosaic(picture: Picture, pattern: str) -> list[_Repair]:
    """Repair the colours of a raw frame together, because each vouches for the others' peaks."""
    frame, measured = picture.values.shape[1:], picture.measured
    camera = Mosaic(ShiftVaryingBlur(np.pad(_NARROWEST_PSF, 1), frame), pattern)
    model = forward_model(camera, torch.ones(1, 1, *frame))
    planes = np.where(picture.present, picture.values, np.nan)
    noise = estimate_noise(planes, model)
    hot = find_faults(inpaint(planes, measured), measured, model) > 0
    planes = inpaint(planes, measured & ~hot)
    return [(plane, hot & sites, noise) for plane, sites in zip(planes, picture.sites, strict=True)]


def _hot_pixels(plane: np.ndarray) -> np.ndarray:
    return fault_scores(plane[None], _NARROWEST_PSF[None])[0] > 0
