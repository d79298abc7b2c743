"""A model of one image as the sum of its sources, so that each can be freed of its neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import LinearOperator, cg, spsolve
from scipy.spatial import KDTree

from pnp_sv.base.filters import spatial_axes
from pnp_sv.base.inpainting import inpaint
from pnp_sv.calibration.points.planes import SourcePlane
from pnp_sv.calibration.points.sources import Source, SourceImage, SourceVerdict, places_of
from pnp_sv.calibration.points.stacks import SourceStack
from pnp_sv.calibration.stamps import crop_centre, energy, fourier_shift, gaussian_blur, per_stamp
from pnp_sv.physics.boundary import Shape

# The constants of this module are heuristics.
# Finite differences understate a sharp PSF's slope, so only this part of a step is taken.
_STEP_DAMPING = 0.7
# A residual near a source is taken for its misfit, up to this fraction of the model there.
_MISFIT_ALLOWANCE = 0.3
# A new source must be at least this many pixels from every known one.
_MIN_SEPARATION = 3
# In a stack, a new source is worth modelling if it has this fraction of the median flux.
_MIN_RELATIVE_FLUX = 0.03
# A bead shares the residual as if it had at least this fraction of its peak everywhere, so that its
# cone can grow. That floor fades beyond the radius, in pixels, in favour of nearer beads.
_CONE_FLOOR, _CONE_RADIUS = 1e-3, 16
# In a mosaic, detail that less than this fraction of the sources sample is left to interpolation.
_MOSAIC_RIDGE = 0.1


class SourceModel(ABC):
    """The sources of one image, each drawn in a ``box`` around the pixel nearest to its place.

    Attributes:
        drawn: The ``(n, *box)`` light of each source. It is zero before the first `fit`.
        residual: The image's light minus the model, and 0 at the pixels that are not valid.
        core_light: The residual plus the model of the sources' cores, to which those are fitted.
    """

    def __init__(self, image: SourceImage, sources: list[Source], box: Shape) -> None:
        self.image, self.sources = image, sources
        self.drawn = np.zeros((len(sources), *box), image.pixels.dtype)
        self.residual = image.light * image.valid
        self.core_light = self.residual

    @property
    def box(self) -> Shape:
        return self.drawn.shape[1:]

    @property
    def places(self) -> np.ndarray:
        return places_of(self.sources).reshape(-1, len(self.box))

    @abstractmethod
    def fit(self, psfs: np.ndarray, core: Shape) -> None:
        """Fit each source's flux and place, given its PSF, and then the background under them all.

        The ``(n, *box)`` PSFs set the new box. Only their ``core`` takes part in the fit.
        """

    def stamps(self) -> np.ndarray:
        """Each source without its neighbours, centred and at unit flux, as ``(n, *box)``.

        A stamp is the source's model plus its share of the residual.
        """
        fluxes = self._fluxes()
        fluxes = np.where(fluxes > 0, fluxes, 1)
        stamps = self._residual_shares(fluxes)
        stamps += self.drawn
        stamps /= fluxes
        return fourier_shift(stamps, -self._offsets())

    def overlaps(self, core: Shape) -> np.ndarray:
        """For each source, the fraction by which its neighbours' light would raise its flux."""
        cores = crop_centre(self.drawn, core)
        neighbours = self.cut(self._paste(cores), core) - cores
        return (cores * neighbours).sum(spatial_axes(cores)) / energy(cores).clip(1e-30)

    @abstractmethod
    def companions(self) -> list[Source]:
        """The new sources that the residual shows. They are too uncertain to shape the field."""

    def cut(self, image: np.ndarray, box: Shape) -> np.ndarray:
        """The ``box`` of ``image`` at each source, with zeros beyond the image's edges."""
        stamps = np.zeros((len(self.sources), *box), image.dtype)
        for stamp, (in_image, in_box) in zip(stamps, self._windows(box), strict=True):
            stamp[in_box] = image[in_image]
        return stamps

    def _paste(self, stamps: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        """An image that has each stamp at its source."""
        image = np.zeros(self.image.pixels.shape, stamps.dtype)
        for stamp, (in_image, in_box) in zip(stamps, self._windows(stamps.shape[1:]), strict=True):
            combine(image[in_image], stamp[in_box], out=image[in_image])
        return image

    def _windows(self, box: Shape) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """For each source, the same pixels as slices of the image and as slices of its ``box``."""
        corners = self.places.round().astype(int) - np.array(box) // 2
        starts = corners.clip(0)
        stops = np.minimum(corners + box, self.image.pixels.shape).clip(starts)
        limits = np.stack([starts, stops, starts - corners, stops - corners], 1)
        for start, stop, start_in_box, stop_in_box in limits.tolist():
            yield tuple(map(slice, start, stop)), tuple(map(slice, start_in_box, stop_in_box))

    def _flat_indices(self, box: Shape) -> np.ndarray:
        """The ``(n, *box)`` flat indices of the pixels at each source, clipped to the image."""
        corners = self.places.round().astype(int) - np.array(box) // 2
        indices = [
            starts.reshape(-1, *[1] * len(box)) + steps
            for starts, steps in zip(corners.T, np.indices(box, sparse=True), strict=True)
        ]
        return np.ravel_multi_index(indices, self.image.pixels.shape, "clip")

    def _offsets(self) -> np.ndarray:
        """How far each source lies from the centre pixel of its box."""
        return self.places - self.places.round()

    def _fluxes(self) -> np.ndarray:
        return per_stamp([source.flux for source in self.sources], self.drawn)

    def _step(self, psfs: np.ndarray, core: Shape) -> None:
        """Take one Gauss-Newton step on all the fluxes and places together."""
        # A margin around the core keeps the circular shift from wrapping light into it.
        psfs = crop_centre(psfs, tuple(np.minimum(np.add(core, 8), psfs.shape[1:])))
        cores = fourier_shift(psfs, self._offsets(), core).astype(float)
        movable = per_stamp([not source.anchored for source in self.sources], cores)
        slopes = np.gradient(-cores * movable, axis=spatial_axes(cores))
        indices = self._flat_indices(core)
        measured = self.cut(self.image.valid, core) & self.image.sites.ravel()[indices]
        # The unknowns of a source are its flux, and its flux times its move along each axis.
        derivatives = np.stack([cores, *slopes], 1) * measured[:, None]

        # The transposed Jacobian has a row for each unknown, and a column for each pixel in a core.
        pixels, columns = np.unique(indices, return_inverse=True)
        columns = np.broadcast_to(columns.reshape(indices.shape)[:, None], derivatives.shape)
        unknowns = len(cores) * derivatives.shape[1]
        row_starts = np.arange(unknowns + 1) * cores[0].size
        jacobian = sparse.csr_array(
            (derivatives.ravel(), columns.ravel(), row_starts), (unknowns, len(pixels))
        )
        gram = jacobian @ jacobian.T
        gram += sparse.diags_array(1e-4 * gram.diagonal() + 1e-12)
        solution = spsolve(gram.tocsc(), jacobian @ self.core_light.ravel()[pixels].astype(float))

        for source, values in zip(self.sources, solution.reshape(len(cores), -1), strict=True):
            flux, moments = values[0], values[1:]
            if flux > 0:
                source.place = source.place + np.clip(_STEP_DAMPING * moments / flux, -1, 1)
            source.flux = max(flux, 0)

    def _draw(self, psfs: np.ndarray) -> np.ndarray:
        """Draw each source at its flux and place, and return the image of them all."""
        self.drawn = fourier_shift(psfs, self._offsets())
        self.drawn *= self._fluxes()
        return self._paste(self.drawn)

    def _subtract(self, model: np.ndarray, core: Shape) -> None:
        self.residual = (self.image.light - model) * self.image.valid
        self.core_light = self.residual + self._paste(crop_centre(self.drawn, core))

    def _residual_shares(self, fluxes: np.ndarray) -> np.ndarray:
        """The residual, divided at each pixel among the sources whose boxes hold that pixel.

        The sources' ``fluxes`` matter only in a mosaic, whose gaps are filled at unit flux.
        """
        shares = self._share_weights()
        total = self._paste(shares)
        shares *= self.cut(self.residual / np.where(total > 0, total, 1), self.box)
        return shares

    @abstractmethod
    def _share_weights(self) -> np.ndarray:
        """The ``(n, *box)`` proportions in which the sources share the residual."""

    def _first_share_weights(self) -> np.ndarray:
        """Weights for the time before any PSF is known. They favour near and bright sources."""
        offsets = [np.arange(side) - side // 2 for side in self.box]
        distance = np.linalg.norm(np.meshgrid(*offsets, indexing="ij"), axis=0)
        return self._fluxes() * np.exp(-distance).astype(self.drawn.dtype)

    def _new_sources(self, residual: np.ndarray) -> list[Source]:
        nearby_light = ndimage.maximum_filter(self.drawn, 7, axes=spatial_axes(self.drawn))
        allowance = _MISFIT_ALLOWANCE * self._paste(nearby_light, np.maximum)
        excess = np.where(residual > 0, (residual - allowance).clip(0), residual)
        sources = self.image.find_sources(excess)
        for source in sources:
            if source.used:
                source.verdict = SourceVerdict.FAINT
        known = KDTree(self.places)
        return [source for source in sources if known.query(source.place)[0] > _MIN_SEPARATION]


class PlaneModel(SourceModel):
    """The sources of a 2-D image, which may be one colour of a mosaic."""

    image: SourcePlane

    def fit(self, psfs: np.ndarray, core: Shape) -> None:
        self._step(psfs, core)
        self._subtract(self._draw(psfs), core)
        self._step(psfs, core)
        model = self._draw(psfs)
        # Halos are fitted separately to the used sources and to the rejected ones, whose misfit
        # would otherwise pass for a halo of the PSF.
        used_light = self._paste(self._used() * self.drawn)
        self.image.fit_background(np.stack([used_light, model - used_light]))
        self._subtract(model, core)

    def companions(self) -> list[Source]:
        return self._new_sources(inpaint(self.residual[None], self.image.sites[None])[0])

    def _used(self) -> np.ndarray:
        return per_stamp([source.used for source in self.sources], self.drawn)

    def _share_weights(self) -> np.ndarray:
        if not self.drawn.any():
            return self._first_share_weights()
        return gaussian_blur(abs(self.drawn), 1) ** 2 + 1e-30

    def _residual_shares(self, fluxes: np.ndarray) -> np.ndarray:
        shares = super()._residual_shares(fluxes)
        if self.image.sites.all():
            return shares
        # Only the residual is interpolated across the gaps of a mosaic. Repeated rounds therefore
        # converge on the measured pixels, without the blur of interpolation.
        brightness = (self._fluxes() / np.median(self._fluxes()).clip(1e-30)).clip(max=1)
        weights = self._used() * self.cut(self.image.valid, self.box) * brightness**2
        sites = self.image.sites.ravel()[self._flat_indices(self.box)]
        return fluxes * _fill_mosaic_gaps(shares / fluxes, sites, self._offsets(), weights)


class StackModel(SourceModel):
    """The beads of a Z stack."""

    image: SourceStack

    def fit(self, psfs: np.ndarray, core: Shape) -> None:
        # Drawing a volume costs far more than a step, so it is done once for two steps.
        self._step(psfs, core)
        self._step(psfs, core)
        model = self._draw(psfs)
        self.image.fit_background(model)
        self._subtract(model, core)

    def companions(self) -> list[Source]:
        min_flux = _MIN_RELATIVE_FLUX * np.median(self._fluxes())
        return [source for source in self._new_sources(self.residual) if source.flux >= min_flux]

    def _share_weights(self) -> np.ndarray:
        if self.drawn.any():
            weights = np.square(self.drawn / self.drawn.max())
        else:
            weights = self._first_share_weights()
        distance = np.hypot(*(np.indices(self.box[1:]) - self.box[1] // 2), dtype=np.float32)
        floor = _CONE_FLOOR**2 / (1 + (distance / _CONE_RADIUS) ** 2)
        weights += floor * weights.max(spatial_axes(weights), keepdims=True)
        return weights


def _fill_mosaic_gaps(
    stamps: np.ndarray, sites: np.ndarray, offsets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Complete ``stamps`` that are known only at their ``sites`` and lie at ``offsets``.

    Sources fall on different parts of a mosaic's tile, so together they sample all the detail of
    the image that they have in common. That image is fitted by weighted least squares, and only
    each stamp's difference from it is interpolated.
    """
    weights = weights / weights.max((1, 2)).sum().clip(1e-30)

    def at_each_source(common: np.ndarray) -> np.ndarray:
        return fourier_shift(common.reshape(1, *stamps.shape[1:]), offsets)

    def centred_mean(images: np.ndarray) -> np.ndarray:
        return fourier_shift(weights * images, -offsets).sum(0).ravel()

    def normal_product(common: np.ndarray) -> np.ndarray:
        return centred_mean(sites * at_each_source(common)) + _MOSAIC_RIDGE * common

    interpolated = centred_mean(inpaint(stamps, sites))
    normal = LinearOperator((interpolated.size, interpolated.size), normal_product)
    right_side = centred_mean(sites * stamps) + _MOSAIC_RIDGE * interpolated
    common, _ = cg(normal, right_side, interpolated, rtol=1e-3)
    fitted = at_each_source(common)
    return fitted + inpaint(stamps - fitted, sites)
