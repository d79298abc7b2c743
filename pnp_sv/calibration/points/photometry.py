"""PSF photometry of one channel: fit the sources and their field of PSFs in turn.

Each round does the following.

1. Cut a stamp of each source, with the current model of its neighbours subtracted.
2. Fit a field of PSFs to the stamps of the sources that are in use.
3. Take the steps that the schedule lists for this round, such as judging the sources.
4. Fit every flux and place, and the background, under the new field.

`PlanePhotometry` and `StackPhotometry` differ in the kind of field and in the schedule. The
constants are heuristics.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Generic, TypeVar

import numpy as np

from pnp_sv.calibration.inputs import MAX_PSF_SIZE
from pnp_sv.calibration.points.clumps import badly_fitted, likely_clumps
from pnp_sv.calibration.points.detection import DETECTION_SIGMA, box_side, centre_and_radius
from pnp_sv.calibration.points.measurements import SourceStamps
from pnp_sv.calibration.points.selection import Selection
from pnp_sv.calibration.points.source_model import PlaneModel, SourceModel, StackModel
from pnp_sv.calibration.points.sources import Source, SourceVerdict, places_of, used_sources
from pnp_sv.calibration.points.volume_field import VolumeField
from pnp_sv.calibration.smooth_field import SmoothField
from pnp_sv.calibration.stamps import (
    crop_centre,
    enclosing_box,
    energy,
    gaussian_blur,
    per_stamp,
    resize_box,
)
from pnp_sv.physics.boundary import Shape

# Sources with these verdicts are judged again in each round.
_OPEN_VERDICTS = SourceVerdict.USED, SourceVerdict.CLUMP, SourceVerdict.CROWDED
# A source is crowded if its surroundings make its flux uncertain by more than this fraction.
_MAX_FLUX_ERROR = 0.1
# Two equal sources overlap by this much when they are 1.2 FWHM apart. How closer ones share their
# light depends more on the model than on the picture.
_MAX_OVERLAP = 0.15
# A bead in a stack is placed and judged by its core: a box of this many times its FWHM.
_CORE_OVER_FWHM = 4
# While a stack is fitted, its box holds these fractions of the light in depth and in width.
_WORKING_BOX_LIGHT = 0.999, 0.99

_Field = TypeVar("_Field", SmoothField, VolumeField)
_Schedule = list[list[Callable[[], None]]]


@dataclass(frozen=True)
class _Candidates:
    """The sources that are judged in one round.

    Attributes:
        mask: Which of all the modelled sources these are.
        used: Which of these were in use when the round began.
        cores: The stamps of their cores.
        used_images: The stamps of those in use, in the whole box.
    """

    sources: list[Source]
    mask: np.ndarray
    used: np.ndarray
    cores: SourceStamps
    used_images: np.ndarray


class Photometry(ABC, Generic[_Field]):
    """The state of the fit. The sources are drawn in the ``box``, and judged by its ``core``."""

    field: _Field
    candidates: _Candidates

    def __init__(
        self, selections: list[Selection], model: type[SourceModel], box: Shape, core: Shape
    ) -> None:
        self.images = [selection.image for selection in selections]
        self.models = [
            model(selection.image, selection.modelled, box)
            for selection in selections
            if selection.modelled
        ]
        self.shape = self.images[0].pixels.shape
        self.box, self.core = box, core

    @property
    def sources(self) -> list[Source]:
        return [source for model in self.models for source in model.sources]

    @property
    def stamps(self) -> SourceStamps:
        """The cores of the sources to which the field is fitted."""
        return self.candidates.cores[self.candidates.used]

    def measure(self) -> tuple[_Field, SourceStamps, list[Source]]:
        """Return the field, the stamps that shaped it, and every source with its final verdict."""
        for steps in self._schedule():
            self._cut_stamps()
            self.field = self._fit_field()
            for step in steps:
                step()
            for model in self.models:
                model.fit(resize_box(self.field(model.places), self.box), self.core)
        self._cut_stamps()
        self.field = self._fit_final_field()
        self._finish_sources()
        return self.field, self.stamps, self.sources

    @abstractmethod
    def _schedule(self) -> _Schedule:
        """For each round, the steps between the fit of the field and that of the sources."""

    @abstractmethod
    def _fit_field(self) -> _Field:
        """Fit a field to the candidates that are in use."""

    def _fit_final_field(self) -> _Field:
        return self._fit_field()

    @abstractmethod
    def _core_levels(self, cores: np.ndarray) -> np.ndarray:
        """The typical value in the core of each unit-flux stamp, which sets its photon noise."""

    def _candidate_images(self, mask: np.ndarray, used_fluxes: np.ndarray) -> np.ndarray:
        """The whole stamps of the sources in ``mask``.

        ``used_fluxes`` has the flux of each of those that is in use, and 0 for the others.
        """
        return np.concatenate([model.stamps() for model in self.models])[mask]

    def _cut_stamps(self) -> None:
        """Choose the candidates of a new round, and cut their stamps."""
        for source in self.sources:
            # What stood out at first may prove to be the light of its neighbours.
            noise_std = self.images[source.picture].noise_std
            if source.verdict in _OPEN_VERDICTS and source.flux < 2 * noise_std:
                source.verdict = SourceVerdict.FAINT
        mask = np.array([source.verdict in _OPEN_VERDICTS for source in self.sources])
        sources = list(compress(self.sources, mask))
        used = np.array([source.used for source in sources])
        if not used.any():
            raise ValueError("found sources, but none of them looks like the image of a point")
        images = self._candidate_images(mask, _fluxes(sources) * used)
        cores = self._with_uncertainties(sources, crop_centre(images, self.core).copy())
        self.candidates = _Candidates(sources, mask, used, cores, images[used])

    def _with_uncertainties(self, sources: list[Source], cores: np.ndarray) -> SourceStamps:
        fluxes = _fluxes(sources)
        images = [self.images[source.picture] for source in sources]
        gains = np.array([image.gain for image in images])
        photon_variance = gains * fluxes * np.median(self._core_levels(cores))
        noise = [image.noise_std for image in images]
        clutter = [self.images[source.picture].noise_at(source.place) for source in sources]
        return SourceStamps(
            places=places_of(sources),
            images=cores,
            noise_variance=(np.square(noise) + photon_variance) / fluxes**2,
            total_variance=(np.square(clutter) + photon_variance) / fluxes**2,
            misfit=np.array([source.misfit for source in sources]),
        )

    def _judge(self) -> None:
        """Compare each candidate with the prediction of a field that was fitted without it."""
        sources, used, cores = self.candidates.sources, self.candidates.used, self.candidates.cores
        expected = crop_centre(self.field(cores.places), self.core)
        expected[used] = self.field.held_out
        clumps = badly_fitted(cores, expected, _fluxes(sources), used)
        clutter_variance = cores.total_variance - cores.noise_variance
        crowded = clutter_variance > _MAX_FLUX_ERROR**2 * energy(expected)
        misfits = energy(gaussian_blur(cores.images - expected, 1))
        for index, source in enumerate(sources):
            source.misfit = misfits[index]
            if crowded[index]:
                source.verdict = SourceVerdict.CROWDED
            else:
                source.verdict = SourceVerdict.CLUMP if clumps[index] else SourceVerdict.USED

    def _add_companions(self) -> None:
        """Add the sources that brighter ones hid, and drop those that have no light."""
        for model in self.models:
            model.sources = _with_light(model.sources) + model.companions()

    def _drop_dark(self) -> None:
        for model in self.models:
            model.sources = _with_light(model.sources)

    def _reject_blends(self) -> None:
        """Call overlapping sources clumps. This makes sense only once companions are modelled."""
        blended = self._blended()[self.candidates.mask]
        for source in compress(self.candidates.sources, blended):
            source.verdict = SourceVerdict.CLUMP

    def _blended(self) -> np.ndarray:
        return np.concatenate([model.overlaps(self.core) for model in self.models]) > _MAX_OVERLAP

    def _finish_sources(self) -> None:
        # A faint companion that overlaps another source is a part of a clump that was split.
        for source in compress(self.sources, self._blended()):
            if source.verdict == SourceVerdict.FAINT:
                source.verdict = SourceVerdict.CLUMP
        # During the fit a flux only scales a PSF, whose sum need not be 1.
        for model in self.models:
            for source, light in zip(model.sources, model.drawn, strict=True):
                source.flux = float(light.sum())


class PlanePhotometry(Photometry[SmoothField]):
    """The photometry of 2-D images. Without a ``box``, the box follows the width of the field."""

    def __init__(self, selections: list[Selection], box: Shape | None) -> None:
        shape = selections[0].image.pixels.shape
        sources = used_sources(source for part in selections for source in part.modelled)
        # A field that was fitted to clumps would explain them, so they start out of use.
        for source in compress(sources, likely_clumps(sources, shape)):
            source.verdict = SourceVerdict.CLUMP
        self._box_is_fixed = box is not None
        box = box or _square_box(_psf_radius([s.radius for s in used_sources(sources)]), shape)
        super().__init__(selections, PlaneModel, box, core=box)

    def _schedule(self) -> _Schedule:
        return [
            [self._judge, self._follow_width],
            [self._judge, self._follow_width],
            [self._judge, self._follow_width, self._add_companions],
            [self._judge, self._reject_blends, self._follow_width],
            [self._judge, self._reject_blends, self._drop_dark],
            [self._judge, self._reject_blends],
        ]

    def _fit_field(self) -> SmoothField:
        stamps = self.stamps
        images = self.candidates.used_images * stamps.support()
        return SmoothField(stamps.places, images, stamps.plane_weights(), self.shape)

    def _core_levels(self, cores: np.ndarray) -> np.ndarray:
        return cores.max((1, 2)) / 4

    def _follow_width(self) -> None:
        """Adapt the box, and the finest scale of the background, to the width of the PSFs."""
        psfs = gaussian_blur(self.field(self.stamps.places), DETECTION_SIGMA)
        radius = _psf_radius([centre_and_radius(psf)[1] for psf in psfs])
        for model in self.models:
            assert isinstance(model, PlaneModel)
            model.image.psf_radius = radius
        if not self._box_is_fixed:
            self.box = self.core = _square_box(radius, self.shape)


class StackPhotometry(Photometry[VolumeField]):
    """The photometry of Z stacks, in a ``box`` that may shrink."""

    def __init__(self, selections: list[Selection], box: Shape) -> None:
        beads = used_sources(source for part in selections for source in part.modelled)
        widths = np.median([bead.widths for bead in beads], 0)
        core = np.minimum(2 * np.ceil(_CORE_OVER_FWHM / 2 * widths).astype(int) + 1, box)
        super().__init__(selections, StackModel, box, tuple(core.tolist()))

    def _schedule(self) -> _Schedule:
        return [
            [self._judge],
            [self._shrink_box, self._judge],
            [self._judge, self._add_companions],
            [self._judge, self._reject_blends],
            [self._judge, self._reject_blends, self._drop_dark],
            [self._judge, self._reject_blends],
        ]

    def _fit_field(self) -> VolumeField:
        return VolumeField(self.stamps, self.candidates.used_images, self.shape)

    def _fit_final_field(self) -> VolumeField:
        _remove_stray_light(self.candidates.used_images, self.stamps)
        return self._fit_field()

    def _core_levels(self, cores: np.ndarray) -> np.ndarray:
        return cores.mean((1, 2, 3)).clip(0)

    def _candidate_images(self, mask: np.ndarray, used_fluxes: np.ndarray) -> np.ndarray:
        """Where a stamp reaches beyond its stack, it gets the mean of the stamps that do not."""
        images = super()._candidate_images(mask, used_fluxes)
        seen = np.concatenate([model.cut(model.image.sites, self.box) for model in self.models])
        seen = seen[mask]
        weights = (used_fluxes / used_fluxes.max()).astype(images.dtype) ** 2
        total = np.einsum("n,n...->...", weights, images * seen)
        count = np.einsum("n,n...->...", weights, seen)
        np.copyto(images, total / count.clip(1e-30), where=~seen)
        return images

    def _shrink_box(self) -> None:
        """Give up the room that the first box has for a wide-field cone, if there is no cone."""
        needed = enclosing_box(self.field.mean.clip(0), *_WORKING_BOX_LIGHT)
        self.box = tuple(np.maximum(self.core, needed).tolist())
        images = crop_centre(self.candidates.used_images, self.box).copy()
        self.field = VolumeField(self.stamps, images, self.shape)


def _fluxes(sources: list[Source]) -> np.ndarray:
    return np.array([source.flux for source in sources])


def _with_light(sources: list[Source]) -> list[Source]:
    return [source for source in sources if source.flux > 0 or source.given]


def _psf_radius(radii: list[float]) -> float:
    """The radius of the widest PSFs in a field, with a limit that guards against outliers."""
    median, wide = np.quantile(radii, [0.5, 0.9])
    return float(min(wide, 2.5 * median))


def _square_box(radius: float, shape: Shape) -> Shape:
    side = min(box_side(radius), MAX_PSF_SIZE, (min(shape) - 2) | 1)
    return side, side


def _remove_stray_light(images: np.ndarray, cores: SourceStamps) -> None:
    """Subtract, in place, light that only one bead has outside its core, such as that of dust.

    Every PSF of the field would otherwise inherit some of it.
    """
    if len(images) < 3:
        return
    excess = gaussian_blur(images, 1.5)
    excess -= np.median(excess, 0)
    # Six times the median absolute deviation is 4 σ. Beads fainter than the median are noisier.
    relative_noise = np.sqrt(cores.noise_variance / np.median(cores.noise_variance)).clip(1)
    excess -= 6 * np.median(abs(excess), 0) * per_stamp(relative_noise, excess)
    crop_centre(excess, cores.images.shape[1:])[:] = 0
    images -= excess.clip(0)
