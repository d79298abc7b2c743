"""A measurement beside its operator, with what can be told of its pixels before any noise model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from pnp_sv.base.filters import inpaint, smooth
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor import colours, defects
from pnp_sv.sensor.clipping import clipping_level
from pnp_sv.sensor.patterns import compression_deviation
from pnp_sv.sensor.points import find_points


class NoDataError(ValueError):
    """Every pixel of a measurement is missing or left out."""

    def __str__(self) -> str:
        return "y has no usable pixel: every one is NaN, infinite, saturated or masked"


@dataclass(frozen=True, eq=False)
class Sample:
    """One image, or a part of one. All maps are ``(C, *space)``. `Sample.of` builds it.

    Attributes:
        raw: The values as they were given.
        y: The same, with a smooth continuation in place of those that are missing or wrong.
        weights: The user's, lessened for doubtful pixels, and 0 for those that are not used.
        usual_weight: The local mean of the user's weights that are not 0. It is their largest if
            they are all equal, or there is no screening.
        background: Known light that is not from the scene.
        blocking: The standard deviation of JPEG's error, or 0.
        clipped: Pixels that say only that the light was at least ``saturation``.
        left_out: The pixels of each cause, other than the user's mask.
        points: The scene of the points, at the model's unit gain, if there are any.
        unbinned: If this sample's pixels are bins, the sample that was binned.
        binning: The pixels of that one in each bin, along each axis.
    """

    model: ForwardModel
    raw: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    usual_weight: np.ndarray | float
    background: np.ndarray
    blocking: float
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
        """``suspected`` is a level at which other frames of this camera were clipped.

        With ``screen``, blank, faulty and clipped pixels are sought.
        """
        wanted = (weights > 0) & ~model.blind
        missing = wanted & ~np.isfinite(raw)
        known, screen = wanted & ~missing, screen and model.carries_light
        if not known.any():
            raise NoDataError
        if (largest := np.abs(raw).max(where=known, initial=0)) > np.finfo(np.float32).max:
            raise ValueError(
                f"the image has values of up to {largest:.3g}, beyond single precision; scale it "
                "down, or make them NaN if they mark missing pixels"
            )
        y, blank, faults = inpaint(raw, known), np.zeros_like(known), np.zeros(raw.shape)
        blocking = compression_deviation(colours.gray(y, model))
        if screen:
            blank = defects.blank_pixels(
                model.sampling.merged(y), model.sampling.merged(known), blocking
            )
            blank = blank & model.sampling.sites
            if blank.any():
                y, known = inpaint(y, model.sampling.sites & ~blank), known & ~blank
            faults = known * find_faults(y, known, model, blocking)
            # The operator's own shading, as at a dark boundary, is no fault of the sensor.
            if (
                faults.any()
                and np.ptp(flat := model.sampling.interpolated(model.array(model.flat))) > 0.01
            ):
                faults = np.minimum(
                    faults, find_faults(y / flat.clip(0.05), known, model, blocking)
                )
            if faults.any():
                y = model.sampling.interpolated(
                    y + faults * (inpaint(y, known & (faults == 0)) - y)
                )
        sound = known & (faults < 1)
        if saturation is None:
            saturation = clipping_level(raw[sound], suspected) if screen else np.inf
        clipped = sound & (raw >= saturation)
        if not (sound & ~clipped).any():
            raise NoDataError

        causes = {"NaN": missing, "blank": blank, "saturated": clipped, "hot": known & ~sound}
        left_out = {cause: pixels for cause, pixels in causes.items() if pixels.any()}
        least, most = float(weights[wanted].min()), float(weights[wanted].max())
        usual: np.ndarray | float = most
        if screen and least < most:
            usual = smooth(inpaint(weights, wanted).clip(least, most), 1.5)
        weights = np.where(sound, weights * (1 - faults), 0)
        return cls(
            model, raw, y, weights, usual, background, blocking, saturation, clipped, left_out
        )

    def with_points(self) -> "Sample":
        """The sample with its stars or puncta fitted. In a volume the data step follows each."""
        model = self.model
        if self.y.ndim > 3 or not model.carries_light:
            return self
        guess = (
            np.maximum(inpaint(self.y, model.sampling.sites & ~self.clipped), self.y)
            - self.background
        )
        grain = max(defects.grain(colours.gray(self.y, model)), self.blocking)
        return replace(self, points=find_points(model, guess, self.measured, self.clipped, grain))

    @cached_property
    def measured(self) -> np.ndarray:
        """The pixels whose values count as they stand."""
        return (self.weights > 0) & ~self.clipped

    @cached_property
    def flat(self) -> np.ndarray:
        """The flat field A·1, at the model's unit gain."""
        return self.model.array(self.model.flat)

    @cached_property
    def level(self) -> np.ndarray:
        """Each pixel's expected value. A pixel's own would trust those that happen to be low."""
        return self.averaged(self.y)

    def averaged(self, image: np.ndarray) -> np.ndarray:
        """A local mean that leaves a fifth of the noise. It is wider where a plane has holes."""
        return smooth(image, 1.5 / self.model.sampling.sites.mean() ** 0.5)

    @cached_property
    def point_light(self) -> np.ndarray:
        """What the ``points`` add to ``y``."""
        if self.points is None:
            return np.zeros(self.y.shape)
        return self.model.sampling.interpolated(self.model.array(self.model.A(self.points)))


def find_faults(
    y: np.ndarray, known: np.ndarray, model: ForwardModel, least: float = 0.0
) -> np.ndarray:
    """The `faultiness` of single pixels and of whole lines."""
    psfs = model.psfs.reshape(-1, *model.psfs.shape[1 - y.ndim :])
    if model.sampling.tile is None:
        faults = defects.faultiness(y, psfs, least, known)
        return defects.with_lines(faults, y, psfs, least, model.sampling.sites, known)
    least = max(least, defects.quantum(y[model.sampling.sites]) / 2)
    faults = defects.faultiness(colours.gray(y, model), psfs, least) * colours.unconfirmed(y, model)
    return defects.with_lines(
        faults * model.sampling.sites, y, psfs, least, model.sampling.sites, known
    ).max(0)
