"""A smooth field of PSFs as a sum of terms: a shape in the box times a function of the field.

Edges in two directions show two projections of a PSF well, and its corners show the rest faintly.
But a lens's PSF turns about the axis with its place, so the edges round a circle show it from all
sides. The terms therefore come in three families: those that turn so, those that are the same
everywhere, and those that vary freely. How much each is needed is learned from the chart.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
from scipy import sparse

from pnp_sv.physics.boundary import Shape

# The highest harmonic round a PSF, and the most half periods of a cosine over the field.
_HARMONICS, _DEGREE = 8, 8
# Shapes resolve `_FINEST` pixels in a PSF's core, and ever less beyond a radius of `_CORE`.
_FINEST, _CORE = 0.75, 5.0
# The cosines span this many times the frame, so that they do not level off at its rim.
_BEYOND = 1.4
TURNING, CONSTANT, FREE = range(3)


@dataclass(frozen=True)
class Shapes:
    """Rings times harmonics round them, under an envelope of this ``width``."""

    radius: int
    width: float

    @property
    def rings(self) -> int:
        return int(np.ceil(_CORE * np.arcsinh(self.radius / _CORE) / _FINEST))

    @cached_property
    def _polar(self) -> np.ndarray:
        steps = np.arange(-self.radius, self.radius + 1)
        return steps[:, None] + 1j * steps

    @cached_property
    def start(self) -> np.ndarray:
        """The PSF to which the shapes are added."""
        spot = (1 + abs(self._polar / self.width) ** 2) ** -2.5
        spot = (spot - spot[0, self.radius]).clip(0)
        return spot / spot.sum()

    @cached_property
    def images(self) -> np.ndarray:
        """The ``(n, side, side)`` shapes, in the order of `index`. Each sums to zero."""
        r, angle = abs(self._polar), np.angle(self._polar)
        warped = (np.arcsinh(r / _CORE) / np.arcsinh((self.radius + 0.5) / _CORE)).clip(max=1)
        rings = np.exp(-((self.rings * warped - np.arange(self.rings)[:, None, None]) ** 2))
        # The wings of a diffraction pattern fall as r⁻³.
        rings *= self.start.max() * (1 + (r / self.width) ** 2) ** -1.5 * (1 - warped**8)
        turns = [np.ones(r.shape)]
        for m in range(1, _HARMONICS + 1):
            resolved = 1 - 1 / (1 + (np.pi * r / m) ** m)  # Pixels show it from r = m / π on.
            turns += [resolved * np.sin(m * angle), resolved * np.cos(m * angle)]
        images = (np.array(turns)[:, None] * rings).reshape(-1, *r.shape)
        return images - images.sum((1, 2), keepdims=True) * self.start

    def index(self, ring: int, harmonic: int, sine: bool) -> int:
        return (2 * harmonic - sine) * self.rings + ring


@dataclass(frozen=True)
class Terms:
    """The terms of a field over a frame of ``shape``. One that turns has two parts, others one.

    Attributes:
        traits: Each term's family, ring, harmonic and degree, and whether it breaks the frame's
            mirror symmetries. Its prior variance follows from these.
        parts: Each part's term, shape, and column of `functions`, in the order of the shapes.
    """

    shapes: Shapes
    shape: Shape
    traits: np.ndarray
    parts: np.ndarray

    @classmethod
    def every(cls, shapes: Shapes, shape: Shape) -> Self:
        traits: list[tuple[int, ...]] = []
        parts, count = [], _DEGREE + 1
        for ring, m in product(range(shapes.rings), range(_HARMONICS + 1)):
            sines = (False, True)[: 1 + (m > 0)]
            for degree in range(count):
                for sine in sines:
                    function = count * (count + 2 * m - sine) + degree
                    parts.append((len(traits), shapes.index(ring, m, sine), function))
                traits.append((TURNING, ring, m, degree, 0))
            for sine, down, across in product(sines, range(count), range(count)):
                if (degree := down + across) <= _DEGREE:
                    lopsided = (down + m + sine) % 2 or (across + sine) % 2
                    parts.append((len(traits), shapes.index(ring, m, sine), count * down + across))
                    traits.append((FREE if degree else CONSTANT, ring, m, degree, lopsided))
        return cls(shapes, shape, np.array(traits), np.array(sorted(parts, key=lambda p: p[1])))

    def only(self, kept: np.ndarray) -> Self:
        """The terms that the mask ``kept`` marks."""
        parts = self.parts[kept[self.parts[:, 0]]]
        parts[:, 0] = kept.cumsum()[parts[:, 0]] - 1
        return replace(self, traits=self.traits[kept], parts=parts)

    def functions(self, places: np.ndarray) -> np.ndarray:
        """At ``(n, 2)`` places: cosines of row and column, then of height times harmonics."""
        half = (np.array(self.shape) - 1) / 2
        down, across = _cosines(((places / half - 1).T / _BEYOND + 1) / 2)
        polar = (places - half) @ (1, 1j) / np.hypot(*half)
        turns = [np.ones(len(places))]
        for m in range(1, _HARMONICS + 1):
            turn = np.tanh(2 * abs(polar)) ** min(m, 2) * np.exp(
                1j * m * np.angle(polar)
            )  # Round on the axis.
            turns += [turn.imag, turn.real]
        heights = _cosines(abs(polar) / _BEYOND)
        products = (
            down[:, :, None] * across[:, None],
            np.transpose(turns)[..., None] * heights[:, None],
        )
        return np.concatenate(products, 1).reshape(len(places), -1)

    @property
    def sums(self) -> sparse.csr_array:
        """The matrix that adds the parts of each term."""
        count = len(self.parts)
        return sparse.csr_array((np.ones(count), (self.parts[:, 0], np.arange(count))))


@dataclass(frozen=True)
class Field:
    """The PSF that gathers each pixel's light: `Shapes.start` plus ``amounts`` of the terms."""

    terms: Terms
    amounts: np.ndarray

    @cached_property
    def _images(self) -> np.ndarray:
        """The image that each of the `Terms.functions` multiplies."""
        (term, shape, function), images = self.terms.parts.T, self.terms.shapes.images
        table = sparse.coo_array((self.amounts[term], (function, shape))).toarray()
        return np.tensordot(table, images, 1)

    def gathering(self, places: np.ndarray) -> np.ndarray:
        return self.terms.shapes.start + np.tensordot(self.terms.functions(places), self._images, 1)

    def scattering(self, places: np.ndarray) -> np.ndarray:
        """The PSFs of sources at ``places``: tap u is that of the pixel at p + u, which gathers it.

        The field is interpolated over the box, by a parabola along each axis.
        """
        radius = self.terms.shapes.radius
        u = np.linspace(-2, 2, 2 * radius + 1)
        shares = {-1: u * (u - 1) / 2, 0: 1 - u**2, 1: u * (u + 1) / 2}
        psfs = np.zeros((len(places), len(u), len(u)))
        for down, across in product(shares, repeat=2):
            gathered = self.gathering(places + np.multiply((down, across), radius / 2))
            psfs += np.outer(shares[down], shares[across]) * gathered
        return psfs / psfs.sum((1, 2), keepdims=True)


def _cosines(x: np.ndarray) -> np.ndarray:
    return np.cos(np.pi * x[..., None] * np.arange(_DEGREE + 1))
