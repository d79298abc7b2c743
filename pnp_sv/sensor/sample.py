"""A measurement with its operator, screened for missing, blank, faulty and clipped pixels.

The screening needs no model of the noise, and comes first so that outliers cannot bias the fit of
that model.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.filters import Coordinates, sample_stride
from pnp_sv.base.inpainting import inpaint
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.clipping import clipping_level
from pnp_sv.sensor.defects import blank_pixels, find_faults
from pnp_sv.sensor.patterns import jpeg_sigma
from pnp_sv.sensor.points import find_points
from pnp_sv.sensor.roughness import noise_lower_bound

#: A division by the flat field takes it as at least this, so that dark corners do not blow up.
MIN_FLAT_FIELD = 0.05
# A blank region of this many pixels along each axis is too wide to be interpolated across.
_WIDE_BLANK = 4
# A Gaussian of this σ leaves 1 / (2 √π σ), or about a fifth, of the rms of white noise in 2-D.
LOCAL_MEAN_WIDTH = 1.5
# So many pixels give a mean or a median to a few thousandths of their spread.
_SAMPLED_PIXELS = 2**16


class NoDataError(ValueError):
    """Every pixel of a measurement is missing or left out."""

    def __str__(self) -> str:
        return "y has no usable pixel: every one is NaN, infinite, saturated or masked"


@dataclass(frozen=True, eq=False)
class Sample:
    """One screened image, or a part of one. All maps are ``(C, *space)``. `Sample.of` builds it.

    Attributes:
        model: The operator through which the image was measured.
        raw: The values as they were given.
        y: The values, with those that are missing or wrong inpainted.
        weights: The user's weights, lowered at doubtful pixels, and 0 at those that are not used.
        local_weight: The local mean of the user's positive weights. It is their maximum if they
            are all equal, or if there was no screening.
        background: Known light that is not from the scene.
        jpeg_error: The standard deviation of JPEG's error, or 0.
        saturation: The level at which values are clipped, or infinity.
        clipped: A mask of the pixels that say only that the light was at least ``saturation``.
        left_out: A mask of the unused pixels for each cause, other than the user's mask.
        points: The scene of the point sources, at the model's unit gain, if there are any.
        unbinned: The sample that was binned, if this sample's pixels are bins.
        binning: The size of those bins along each axis, in pixels.
    """

    model: ForwardModel
    raw: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    local_weight: np.ndarray | float
    background: np.ndarray
    jpeg_error: float
    saturation: float
    clipped: np.ndarray
    left_out: dict[str, np.ndarray]
    points: Tensor | None = None
    unbinned: "Sample | None" = None
    binning: tuple[int, ...] = ()

    @classmethod
    def of(
        cls,
        model: ForwardModel,
        raw: np.ndarray,
        weights: np.ndarray,
        background: np.ndarray,
        *,
        saturation: float | None = None,
        suspected: float = np.inf,
        screen: bool = True,
    ) -> "Sample":
        """Build the sample of a ``raw`` measurement.

        With ``screen``, blank and faulty pixels are sought, and so is the ``saturation`` unless it
        is given. ``suspected`` is a level at which other frames of this camera were clipped.
        """
        screen = screen and model.preserves_positivity
        unmasked = (weights > 0) & ~model.unobserved
        missing = unmasked & ~np.isfinite(raw)
        known = unmasked & ~missing
        _check_values(raw, known)
        y = model.sampling.inpainted(raw, known)
        jpeg_error = jpeg_sigma(model.sampling.without_colour_pattern(y))

        blank, fault_scores = np.zeros_like(known), np.zeros(raw.shape)
        if screen:
            y, blank = _inpaint_blank_regions(y, known, model, jpeg_error)
            known = known & ~blank
            y, fault_scores = _inpaint_faults(y, known, model, jpeg_error)
        usable = known & (fault_scores < 1)
        if saturation is None:
            saturation = clipping_level(raw[usable], suspected) if screen else np.inf
        clipped = usable & (raw >= saturation)
        if not (usable & ~clipped).any():
            raise NoDataError

        causes = {"NaN": missing, "blank": blank, "saturated": clipped, "hot": known & ~usable}
        return cls(
            model=model,
            raw=raw,
            y=y,
            weights=np.where(usable, weights * (1 - fault_scores), 0),
            local_weight=_local_mean_weight(weights, unmasked, screen),
            background=background,
            jpeg_error=jpeg_error,
            saturation=saturation,
            clipped=clipped,
            left_out={cause: mask for cause, mask in causes.items() if mask.any()},
        )

    def with_points(self) -> "Sample":
        """A copy with its point sources fitted. In a volume they are left to the data step."""
        model = self.model
        if self.y.ndim > 3 or not model.preserves_positivity:
            return self
        # Inpainting continues the slopes of a clipped star, and so guesses at its lost peak.
        unclipped = np.maximum(model.sampling.inpainted(self.y, ~self.clipped), self.y)
        min_noise = noise_lower_bound(model.sampling.without_colour_pattern(self.y))
        min_noise = max(min_noise, self.jpeg_error)
        light = unclipped - self.background
        points = find_points(model, light, self.measured, self.clipped, min_noise)
        return replace(self, points=points)

    @cached_property
    def measured(self) -> np.ndarray:
        """A mask of the pixels that are used and not clipped."""
        return (self.weights > 0) & ~self.clipped

    def at_sampled_pixels(self, values: np.ndarray | float) -> np.ndarray:
        """A map's values at `measured` pixels from all over the frame: enough for an average."""
        return np.broadcast_to(values, self.y.shape)[self._sampled_pixels]

    @cached_property
    def _sampled_pixels(self) -> Coordinates:
        pixels = np.flatnonzero(self.measured)
        stride = sample_stride(len(pixels), _SAMPLED_PIXELS)
        return np.unravel_index(pixels[::stride], self.y.shape)

    @cached_property
    def unrestored(self) -> np.ndarray:
        """The mask of the blank regions that keep their values, so that nothing is invented.

        A blank line is narrow enough to be bridged, and is not in the mask.
        """
        model = self.model
        if "blank" not in self.left_out or model.crop(model.unit_scene).shape[1:] != self.raw.shape:
            return np.array(False)
        blank = model.sampling.merged(self.left_out["blank"])
        wide = ndimage.grey_opening(blank, (1,) + (_WIDE_BLANK,) * (blank.ndim - 1))
        return ndimage.binary_propagation(wide, mask=blank)

    @cached_property
    def flat_field(self) -> np.ndarray:
        """The flat field A·1, at the model's unit gain."""
        return self.model.to_array(self.model.flat_field)

    @cached_property
    def level(self) -> np.ndarray:
        """An estimate of each pixel's expected value, from which its photon noise follows.

        A variance from the pixel's noisy value would favour the pixels that happen to be low.
        """
        return self.local_mean(self.y)

    def local_mean(self, image: np.ndarray) -> np.ndarray:
        """Smooth a map to a fifth of its noise. The filter is wider where a plane has holes."""
        return smooth(image, LOCAL_MEAN_WIDTH / self.model.sampling.density**0.5)

    @cached_property
    def point_light(self) -> np.ndarray:
        """The image of the ``points``: what they add to ``y``."""
        if self.points is None:
            return np.zeros(self.y.shape)
        return self.model.sampling.interpolated(self.model.to_array(self.model.A(self.points)))


def _check_values(raw: np.ndarray, known: np.ndarray) -> None:
    if not known.any():
        raise NoDataError
    largest = np.abs(raw).max(where=known, initial=0)
    if largest > np.finfo(np.float32).max:
        raise ValueError(
            f"the image has values of up to {largest:.3g}, beyond single precision; scale it "
            "down, or make them NaN if they mark missing pixels"
        )


def _inpaint_blank_regions(
    y: np.ndarray, known: np.ndarray, model: ForwardModel, min_noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """The image with its blank regions inpainted, and the mask of those regions."""
    sampling = model.sampling
    blank = blank_pixels(sampling.merged(y), sampling.merged(known), min_noise) & sampling.sites
    if blank.any():
        y = sampling.inpainted(y, ~blank)
    return y, blank


def _inpaint_faults(
    y: np.ndarray, known: np.ndarray, model: ForwardModel, min_noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """The image with each pixel inpainted in proportion to its fault score, and those scores."""
    scores = known * find_faults(y, known, model, min_noise)
    if scores.any():
        # The operator's shading, as at a dark boundary, is no fault of the sensor. Where the flat
        # field varies by over 1%, a fault must also show in the flat-fielded image.
        flat = model.sampling.interpolated(model.to_array(model.flat_field))
        if np.ptp(flat) > 0.01:
            flat_fielded = y / flat.clip(MIN_FLAT_FIELD)
            scores = np.minimum(scores, find_faults(flat_fielded, known, model, min_noise))
    if scores.any():
        inpainted = model.sampling.inpainted(y, known & (scores == 0))
        y = model.sampling.interpolated(y + scores * (inpainted - y))
    return y, scores


def _local_mean_weight(
    weights: np.ndarray, unmasked: np.ndarray, screen: bool
) -> np.ndarray | float:
    """A smooth map of the unmasked weights if they vary and ``screen`` is on, or their peak."""
    positive = weights[unmasked]
    lowest, highest = float(positive.min()), float(positive.max())
    if screen and lowest < highest:
        return smooth(inpaint(weights, unmasked).clip(lowest, highest), LOCAL_MEAN_WIDTH)
    return highest
