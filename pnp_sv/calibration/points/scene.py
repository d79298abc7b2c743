"""The sources of one picture as a model of its light. Neighbours are subtracted, not dropped."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import LinearOperator, cg, spsolve
from scipy.spatial import KDTree

from pnp_sv.base.filters import inpaint, spatial_axes
from pnp_sv.calibration.points.sources import Plane, Source, Verdict
from pnp_sv.calibration.points.volume_field import VolumeField
from pnp_sv.calibration.smooth_field import SmoothField
from pnp_sv.calibration.stamps import (
    crop_centre,
    energy,
    fourier_shift,
    gaussian_blur,
    per_stamp,
    resize_box,
)
from pnp_sv.physics.boundary import Shape

Field = SmoothField | VolumeField

# A 3-D source that the residual reveals is worth modelling if it has this share of the usual flux.
_FAINTEST = 0.03
# A 3-D source claims at least as if it had this share of its peak, so that its cone can grow.
# Beyond this many pixels that claim fades, and light goes rather to a nearer source.
_CONE, _NEAR = 1e-3, 16
# In a mosaic, detail that less than this share of the sources show is left to interpolation.
_RIDGE = 0.1


class Scene:
    """The sources of one plane or stack as a model of its light. Each fills a ``box``."""

    def __init__(self, plane: Plane, sources: list[Source], box: Shape) -> None:
        self.plane, self.box = plane, box
        self.sources = sources
        self.own = np.zeros((len(self.sources), *box), plane.pixels.dtype)
        self.residual = plane.light * plane.valid
        #: The light, less what the model has outside the sources' cores.
        self.inner = self.residual

    @property
    def places(self) -> np.ndarray:
        return np.reshape([source.place for source in self.sources], (-1, len(self.box)))

    def _pixels(self, box: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The flat indices into the plane of a ``box`` at each source, and which can be used."""
        shape, centres = self.plane.pixels.shape, self.places.round().astype(int)
        steps = np.indices(box, sparse=True)
        where = [
            centre.reshape(-1, *(1 for _ in box)) + step - side // 2
            for centre, step, side in zip(centres.T, steps, box, strict=True)
        ]
        return np.ravel_multi_index(where, shape, "clip"), self.cut(self.plane.valid, box)

    def _parts(self, box: Shape) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """For each source, the same pixels as a part of the plane and as a part of its ``box``."""
        for first in self.places.round().astype(int) - np.array(box) // 2:
            start = first.clip(0)
            stop = np.minimum(first + box, self.plane.pixels.shape).clip(start)
            yield tuple(map(slice, start, stop)), tuple(map(slice, start - first, stop - first))

    def cut(self, image: np.ndarray, box: Shape) -> np.ndarray:
        """The ``box`` of ``image`` at each source, with zeros beyond its edges."""
        stamps = np.zeros((len(self.sources), *box), image.dtype)
        for stamp, (there, here) in zip(stamps, self._parts(box), strict=True):
            stamp[here] = image[there]
        return stamps

    def _pasted(self, stamps: np.ndarray, join: np.ufunc = np.add) -> np.ndarray:
        """The plane that has each stamp at its source."""
        image = np.zeros(self.plane.pixels.shape, stamps.dtype)
        for stamp, (there, here) in zip(stamps, self._parts(stamps.shape[1:]), strict=True):
            join(image[there], stamp[here], out=image[there])
        return image

    def fit(self, field: Field, box: Shape, core: Shape) -> None:
        """Fit every flux and position, draw the sources, and measure the background under them."""
        psfs, self.box = resize_box(field(self.places), box), box
        flat = len(box) == 2
        for last in (False, True):
            self._step(crop_centre(psfs, tuple(np.minimum(np.add(core, 8), box))), core)
            # Drawing a volume costs far more than a step, so it takes two steps for each drawing.
            if last or flat:
                self.own = fourier_shift(psfs, self.places - self.places.round())
                self.own *= self._fluxes()
                model = self._pasted(self.own)
                if last:
                    used = per_stamp([s.verdict == Verdict.USED for s in self.sources], self.own)
                    self.plane.settle(model, self._pasted(used * self.own) if flat else None)
                self.residual = (self.plane.light - model) * self.plane.valid
                self.inner = self.residual + self._pasted(crop_centre(self.own, core))

    def _step(self, psfs: np.ndarray, core: Shape) -> None:
        """One Gauss-Newton step on every flux and position together."""
        plane = self.plane
        index, usable = self._pixels(core)
        drawn = fourier_shift(psfs, self.places - self.places.round(), core).astype(float)
        free = per_stamp([not source.anchored for source in self.sources], drawn)
        slopes = np.gradient(-drawn * free, axis=spatial_axes(drawn))
        columns = np.stack([drawn, *slopes], 1) * (usable & plane.sites.ravel()[index])[:, None]
        count, pixels = len(drawn) * columns.shape[1], drawn[0].size
        touched, rows = np.unique(index, return_inverse=True)
        rows = np.broadcast_to(rows.reshape(index.shape)[:, None], columns.shape).ravel()
        design = sparse.csr_array(
            (columns.ravel(), rows, np.arange(count + 1) * pixels), (count, len(touched))
        )
        normal = design @ design.T
        normal += sparse.diags_array(1e-4 * normal.diagonal() + 1e-12)
        solution = spsolve(normal.tocsc(), design @ self.inner.ravel()[touched].astype(float))
        for source, (flux, *moment) in zip(
            self.sources, solution.reshape(len(drawn), -1), strict=True
        ):
            if flux > 0:  # Differences understate a sharp PSF's slope, so take a short step.
                source.place = source.place + np.clip(0.7 * np.array(moment) / flux, -1, 1)
            source.flux = max(flux, 0)

    def _fluxes(self) -> np.ndarray:
        return per_stamp([source.flux for source in self.sources], self.own)

    def _claims(self) -> np.ndarray:
        """In what proportions the sources share each pixel."""
        if not self.own.any():
            steps = np.indices(self.box) - per_stamp(np.array(self.box) // 2, self.own)
            claims = self._fluxes() * np.exp(-np.linalg.norm(steps, axis=0)).astype(self.own.dtype)
        elif len(self.box) == 2:
            claims = gaussian_blur(abs(self.own), 1) ** 2 + 1e-30
        else:
            claims = np.square(self.own / self.own.max())
        if len(self.box) == 3:
            across = np.hypot(*(np.indices(self.box[1:]) - self.box[1] // 2), dtype=np.float32)
            floor = _CONE**2 / (1 + (across / _NEAR) ** 2)
            claims += floor * claims.max(spatial_axes(claims), keepdims=True)
        return claims

    def stamps(self) -> np.ndarray:
        """Each source with its neighbours taken away, centred and at unit flux.

        What the model leaves unexplained is shared among the sources by their light there. Only
        that is carried across a mosaic's holes, so the rounds converge on the measured pixels.
        """
        left = self._claims()
        total = self._pasted(left)
        left *= self.cut(self.residual / np.where(total > 0, total, 1), self.box)
        offsets, fluxes = self.places - self.places.round(), self._fluxes()
        fluxes = np.where(fluxes > 0, fluxes, 1)
        if len(self.box) == 2 and not self.plane.sites.all():
            index, usable = self._pixels(self.box)
            used = per_stamp([s.verdict == Verdict.USED for s in self.sources], left)
            weights = (
                used
                * usable
                * (self._fluxes() / np.median(self._fluxes()).clip(1e-30)).clip(max=1) ** 2
            )
            sites = self.plane.sites.ravel()[index]
            left = fluxes * _completed(left / fluxes, sites, offsets, weights)
        left += self.own
        left /= fluxes
        return fourier_shift(left, -offsets)

    def overlaps(self, core: Shape) -> np.ndarray:
        """For each source, the flux that its neighbours' light would add to it, as a share."""
        own = crop_centre(self.own, core)
        others = self.cut(self._pasted(own), core) - own
        return (own * others).sum(spatial_axes(own)) / energy(own).clip(1e-30)

    def revealed(self) -> list[Source]:
        """The new sources that the residual shows. They are too doubtful to fit the field to."""
        nearby = ndimage.maximum_filter(self.own, 7, axes=spatial_axes(self.own))
        # A misfit under a source is not a source, unless it rivals it.
        doubt = 0.3 * self._pasted(nearby, np.maximum)
        left = self.residual
        if len(self.box) == 2:
            left = inpaint(left[None], self.plane.sites[None])[0]
        excess = np.where(left > 0, (left - doubt).clip(0), left)
        found, tree = self.plane.find(excess, self.sources[0].plane), KDTree(self.places)
        for source in found:
            source.verdict = Verdict.FAINT if source.verdict == Verdict.USED else source.verdict
        least = _FAINTEST * np.median(self._fluxes()) if len(self.box) == 3 else 0
        return [s for s in found if s.flux >= least and tree.query(s.place)[0] > 3]


def _completed(
    stamps: np.ndarray, sites: np.ndarray, offsets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """``stamps`` that are known only at their ``sites``, with the holes filled.

    Sources fall on different places of a mosaic's tile, so together they show all the detail of
    what they have in common. That is fitted by least squares, and only the rest is interpolated.
    """
    shares = weights / weights.max((1, 2)).sum().clip(1e-30)

    def drawn(common: np.ndarray) -> np.ndarray:
        return fourier_shift(common.reshape(1, *stamps.shape[1:]), offsets)

    def averaged(images: np.ndarray) -> np.ndarray:
        return fourier_shift(shares * images, -offsets).sum(0).ravel()

    start = averaged(inpaint(stamps, sites))
    normal = LinearOperator((start.size,) * 2, lambda v: averaged(sites * drawn(v)) + _RIDGE * v)
    common = drawn(cg(normal, averaged(sites * stamps) + _RIDGE * start, start, rtol=1e-3)[0])
    return common + inpaint(stamps - common, sites)
