"""Sources and their PSF field, fitted in turn. Neighbours are subtracted, not dropped."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy import fft, ndimage, sparse
from scipy.sparse.linalg import LinearOperator, cg, spsolve
from scipy.spatial import KDTree

from pnp_sv.calibration.smooth_field import SmoothField
from pnp_sv.calibration.sources import Plane, Source, Verdict, find_sources, smooth_background
from pnp_sv.filters import fill

_ROUNDS = 7
# Even the brightest source differs from the smooth field by about this share of its PSF.
_MODEL_FLOOR = 0.03
# In a mosaic, detail that less than this share of the sources show is left to interpolation.
_RIDGE = 0.1
# A source's images in two colours lie within this many pixels. An affine map needs several.
_TWIN, _FEWEST_TWINS = 3, 6


@dataclass(frozen=True)
class Stamps:
    """The used sources, each alone, centred and at unit flux, with their pixels' noise variance."""

    places: np.ndarray
    images: np.ndarray
    variance: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        power = np.square(self.images).sum((1, 2)) - self.variance * self.images[0].size
        return 1 / (self.variance * 200 + _MODEL_FLOOR**2 * np.median(abs(power)))

    def support(self) -> np.ndarray:
        """The square within which the sources together show light above their noise."""
        mean, size = np.average(self.images, 0, 1 / self.variance), self.images.shape[1]
        ring = abs(np.indices(mean.shape) - size // 2).max(0)
        light, pixels = np.bincount(ring.ravel(), mean.ravel()), np.bincount(ring.ravel())
        faint = light < 3 * np.sqrt(pixels / (1 / self.variance).sum())
        # A faint ring counts only outside half of the light, since a PSF may be hollow.
        lost = faint & (light.cumsum() > 0.5 * light.sum())
        return ring <= max(lost.argmax() if lost.any() else size, 2)


def shifted(stamps: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """``(n, k, k)`` stamps moved by fractions of a pixel, without the blur of interpolation."""
    size = stamps.shape[1]
    down = np.exp(-2j * np.pi * offsets[:, :1] * fft.fftfreq(size))
    across = np.exp(-2j * np.pi * offsets[:, 1:] * fft.rfftfreq(size))
    return fft.irfft2(fft.rfft2(stamps) * down[:, :, None] * across[:, None], (size, size))


def smoothed(stamps: np.ndarray, width: float) -> np.ndarray:
    return ndimage.gaussian_filter(stamps, width, axes=(1, 2))


def centroids(psfs: np.ndarray) -> np.ndarray:
    axis = np.arange(psfs.shape[1]) - psfs.shape[1] // 2
    return np.stack([psfs.sum(2) @ axis, psfs.sum(1) @ axis], 1) / psfs.sum((1, 2))[:, None]


class Scene:
    """The sources of one plane as a model of its light."""

    def __init__(self, plane: Plane, sources: list[Source], size: int) -> None:
        self.plane, self.size = plane, size
        self.sources = [source for source in sources if source.verdict != Verdict.HOT]
        self.own = np.zeros((len(self.sources), size, size))
        self.residual = plane.light * plane.valid

    @property
    def places(self) -> np.ndarray:
        return np.array([source.place for source in self.sources]).reshape(-1, 2)

    def _pixels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each stamp's flat indices into the plane, and which of them can be used."""
        axis, (height, width) = np.arange(self.size) - self.size // 2, self.plane.pixels.shape
        centres = self.places.round().astype(int)
        rows, cols = centres[:, :1, None] + axis[:, None], centres[:, 1:, None] + axis
        index = rows.clip(0, height - 1) * width + cols.clip(0, width - 1)
        inside = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
        return index, inside & self.plane.valid.ravel()[index]

    def fit(self, field: SmoothField) -> None:
        """One Gauss-Newton step on every flux and position together, then draw the sources."""
        psfs = field(self.places)
        index, usable = self._pixels()
        drawn = shifted(psfs, self.places - self.places.round())
        free = np.reshape([not source.anchored for source in self.sources], (-1, 1, 1))
        slopes = np.gradient(-drawn * free, axis=(1, 2))
        columns = (
            np.stack([drawn, *slopes], 1) * (usable & self.plane.sites.ravel()[index])[:, None]
        )
        count, pixels = 3 * len(drawn), self.size**2
        rows = np.broadcast_to(index[:, None], columns.shape).ravel()
        design = sparse.csr_array(
            (columns.ravel(), rows, np.arange(count + 1) * pixels), (count, self.plane.pixels.size)
        )
        normal = design @ design.T
        normal += sparse.diags_array(1e-4 * normal.diagonal() + 1e-12)
        solution = spsolve(normal.tocsc(), design @ self.plane.light.ravel()).reshape(-1, 3)
        for source, (flux, *moment) in zip(self.sources, solution, strict=True):
            if flux > 0:  # Differences understate a sharp PSF's slope, so take a short step.
                source.place = source.place + np.clip(0.7 * np.array(moment) / flux, -1, 1)
            source.flux = max(flux, 0)
        self.own = shifted(psfs, self.places - self.places.round()) * self._fluxes()
        index, usable = self._pixels()
        model = np.bincount(index.ravel(), (self.own * usable).ravel(), self.plane.pixels.size)
        model = model.reshape(self.plane.pixels.shape)
        clean = np.where(self.plane.valid, self.plane.pixels - model, self.plane.background)
        self.plane.background = smooth_background(clean, 0.5, self.plane.block)
        self.residual = (self.plane.light - model) * self.plane.valid

    def _fluxes(self) -> np.ndarray:
        return np.array([source.flux for source in self.sources]).reshape(-1, 1, 1)

    def stamps(self) -> np.ndarray:
        """Each source with its neighbours taken away, centred and at unit flux.

        What the model leaves unexplained is shared among the sources by their light there. Only
        that is carried across a mosaic's holes, so the rounds converge on the measured pixels.
        """
        index, usable = self._pixels()
        if self.own.any():
            claim = smoothed(abs(self.own), 1) ** 2 + 1e-30
        else:
            radius = np.hypot(*(np.indices((self.size,) * 2) - self.size // 2))
            claim = self._fluxes() * np.exp(-radius)
        total = np.bincount(index.ravel(), (claim * usable).ravel())[index]
        left = self.residual.ravel()[index] * usable * claim / np.maximum(total, 1e-300)
        offsets, fluxes = self.places - self.places.round(), np.maximum(self._fluxes(), 1e-30)
        if not (sites := self.plane.sites.ravel()[index]).all():
            used = np.reshape([s.verdict == Verdict.USED for s in self.sources], (-1, 1, 1))
            weights = used * usable * (fluxes / np.median(fluxes)).clip(max=1) ** 2
            left = fluxes * _completed(left / fluxes, sites, offsets, weights)
        return shifted(self.own + left, -offsets) / fluxes

    def revealed(self) -> list[Source]:
        """The new sources that the residual shows. They are too doubtful to fit the field to."""
        peak, nearby = np.zeros(self.residual.size), ndimage.maximum_filter(self.own, (1, 7, 7))
        np.maximum.at(peak, self._pixels()[0].ravel(), nearby.ravel())
        # A misfit under a source is not a source, unless it rivals it.
        doubt = 0.3 * peak.reshape(self.residual.shape)
        left = fill(self.residual[None], self.plane.sites[None])[0]
        excess = np.where(left > 0, (left - doubt).clip(0), left)
        found, tree = find_sources(self.plane, excess, self.sources[0].plane), KDTree(self.places)
        for source in found:
            source.verdict = Verdict.FAINT if source.verdict == Verdict.USED else source.verdict
        return [source for source in found if tree.query(source.place)[0] > 3]


def _completed(
    stamps: np.ndarray, sites: np.ndarray, offsets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """``stamps`` that are known only at their ``sites``, with the holes filled.

    Sources fall on different places of a mosaic's tile, so together they show all the detail of
    what they have in common. That is fitted by least squares, and only the rest is interpolated.
    """
    shares = weights / weights.max((1, 2)).sum().clip(1e-30)

    def drawn(common: np.ndarray) -> np.ndarray:
        return shifted(common.reshape(1, *stamps.shape[1:]), offsets)

    def averaged(images: np.ndarray) -> np.ndarray:
        return shifted(shares * images, -offsets).sum(0).ravel()

    start = averaged(fill(stamps, sites))
    normal = LinearOperator((start.size,) * 2, lambda v: averaged(sites * drawn(v)) + _RIDGE * v)
    common = drawn(cg(normal, averaged(sites * stamps) + _RIDGE * start, start, rtol=1e-3)[0])
    return common + fill(stamps - common, sites)


def measure(
    planes: list[Plane], sources: list[Source], size: int
) -> tuple[SmoothField, Stamps, list[Source]]:
    """The field, the stamps that it was fitted to, and every source with its final verdict."""
    scenes = [Scene(p, [s for s in sources if s.plane == i], size) for i, p in enumerate(planes)]
    scenes, shape = [scene for scene in scenes if scene.sources], planes[0].pixels.shape
    for step in range(_ROUNDS):
        everyone = [source for scene in scenes for source in scene.sources]
        images = np.concatenate([scene.stamps() for scene in scenes])
        candidates = [s.verdict in (Verdict.USED, Verdict.CLUMP) and s.flux > 0 for s in everyone]
        chosen = [source for source, keep in zip(everyone, candidates, strict=True) if keep]
        if not chosen:
            raise ValueError("found sources, but none of them looks like the image of a point")
        images = images[candidates]
        # The noise is that of a source's core, at about a quarter of the usual peak.
        flux, own = np.array([s.flux for s in chosen]), [planes[s.plane] for s in chosen]
        photons = np.array([plane.gain for plane in own]) * flux * np.median(images.max((1, 2))) / 4
        variance = (np.square([plane.deviation for plane in own]) + photons) / flux**2
        places = np.array([source.place for source in chosen])
        used = np.array([source.verdict == Verdict.USED for source in chosen])
        stamps = Stamps(places[used], images[used], variance[used])
        field = SmoothField(stamps.places, stamps.images * stamps.support(), stamps.weights, shape)
        if step == _ROUNDS - 1:
            break

        expected = field(places)
        expected[used] = field.held_out
        for source, odd in zip(chosen, _outliers(places, images, expected, variance), strict=True):
            source.verdict = Verdict.CLUMP if odd else Verdict.USED
        for scene in scenes:
            if step in (2, 4):  # Sources with no light of their own are dropped.
                lit = [source for source in scene.sources if source.flux > 0]
                scene.sources = lit + scene.revealed() if step == 2 else lit
            scene.fit(field)
            scene.fit(field)
    hot = [source for source in sources if source.verdict == Verdict.HOT]
    return field, stamps, everyone + hot


def anchor(sources: list[Source], known: list[Source]) -> None:
    """Put ``sources`` where their ``known`` twins in another colour are, but for an affine map.

    A mosaic's red pixels are too few to place a sharp source: it would be drawn to the nearest.
    """
    own, known = ([s for s in group if s.verdict == Verdict.USED] for group in (sources, known))
    # The planes of several images are kept far apart.
    places, others = (
        np.array([[*s.place, 1e6 * s.plane] for s in group]) for group in (own, known)
    )
    distance, nearest = KDTree(others).query(places)
    if (twins := distance < _TWIN).sum() >= _FEWEST_TWINS:
        terms = np.c_[others[nearest[twins], :2], np.ones(twins.sum())]
        mapped = terms @ np.linalg.lstsq(terms, places[twins, :2])[0]
        for source, place in zip(compress(own, twins), mapped, strict=True):
            source.place, source.anchored = place, True


def _outliers(
    places: np.ndarray, images: np.ndarray, expected: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Sources that fit far worse than their neighbours do: clumps, dust and galaxies."""
    if len(places) < 8:
        return np.zeros(len(places), bool)
    # Smoothed, since a clump differs in its broad shape, and the fine detail is hard to predict.
    left, shape = (np.square(smoothed(a, 1)).sum((1, 2)) for a in (images - expected, expected))
    noise = variance * images[0].size / (4 * np.pi)
    misfit = np.maximum(left - noise, 0) / shape
    distances, near = KDTree(places).query(places, min(len(places), 12))
    usual = np.maximum(np.median(misfit[near], 1), np.median(misfit))
    # With neighbours on one side only, a source is predicted less well through no fault of its own.
    exposed = np.linalg.norm(places[near].mean(1) - places, axis=1) / distances.mean(1)
    return misfit > 6 * usual * (1 + 20 * exposed**4) + noise / shape + 1e-3
