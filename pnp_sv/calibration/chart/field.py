"""A smooth field of PSFs as a sum of terms: each is a basis image times a function of the place.

Edges in two directions show two projections of a PSF well, and corners show the rest only faintly.
But a lens's PSF rotates about the axis with its place, so the edges round a circle show it from all
sides. The terms therefore come in three families: those that rotate so, those that are the same
everywhere, and those that vary freely. How much each family is needed is learned from the chart.

The sizes of the bases are heuristics.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from pnp_sv.physics.boundary import Shape

# This is the highest angular harmonic in a PSF.
_MAX_HARMONIC = 8
# The functions of the place are cosines with from 0 to this many half periods.
_MAX_DEGREE = 8
_DEGREES = _MAX_DEGREE + 1
# The cosines span this many times the frame, so that they do not level off at its rim.
_COSINE_SPAN = 1.4
# The rings are this many pixels apart in the core of a PSF, and ever further beyond its radius.
_RING_SPACING, _CORE_RADIUS = 0.75, 5.0


class TermFamily(IntEnum):
    ROTATING = 0
    CONSTANT = 1
    FREE = 2


class TermTraits(NamedTuple):
    """The properties that set the prior variance of a term. Each has one entry for each term.

    ``asymmetric`` is 1 if the term breaks a mirror symmetry of the frame.
    """

    family: np.ndarray
    ring: np.ndarray
    harmonic: np.ndarray
    degree: np.ndarray
    asymmetric: np.ndarray


class TermParts(NamedTuple):
    """The products of which the terms consist, sorted by their basis image.

    A rotating term has a cosine part and a sine part, and any other term has one part. For each
    part, these are the indices of its term, its basis image and its function of the place.
    """

    term: np.ndarray
    image: np.ndarray
    function: np.ndarray


@dataclass(frozen=True)
class PSFBasis:
    """Rings times angular harmonics within a ``radius``, for PSFs of about this ``width``."""

    radius: int
    width: float

    @property
    def rings(self) -> int:
        return int(np.ceil(_CORE_RADIUS * np.arcsinh(self.radius / _CORE_RADIUS) / _RING_SPACING))

    @cached_property
    def base_psf(self) -> np.ndarray:
        """The unit-sum Moffat profile to which the basis images are added."""
        psf = (1 + abs(self._offsets / self.width) ** 2) ** -2.5
        psf = (psf - psf[0, self.radius]).clip(0)
        return psf / psf.sum()

    @cached_property
    def images(self) -> np.ndarray:
        """The ``(n, side, side)`` basis images, in the order of `index`. Each sums to zero."""
        r, angle = abs(self._offsets), np.angle(self._offsets)
        # This coordinate runs from 0 at the centre to 1 at the rim, with the rings evenly spaced.
        warped = np.arcsinh(r / _CORE_RADIUS) / np.arcsinh((self.radius + 0.5) / _CORE_RADIUS)
        warped = warped.clip(max=1)
        rings = np.exp(-((self.rings * warped - np.arange(self.rings)[:, None, None]) ** 2))
        # The envelope falls as r⁻³, like the wings of a diffraction pattern, and to 0 at the rim.
        rings *= self.base_psf.max() * (1 + (r / self.width) ** 2) ** -1.5 * (1 - warped**8)
        harmonics = [np.ones(r.shape)]
        for m in range(1, _MAX_HARMONIC + 1):
            # The pixels resolve the harmonic m only from the radius m / π outward.
            resolved = 1 - 1 / (1 + (np.pi * r / m) ** m)
            harmonics += [resolved * np.sin(m * angle), resolved * np.cos(m * angle)]
        images = (np.array(harmonics)[:, None] * rings).reshape(-1, *r.shape)
        return images - images.sum((1, 2), keepdims=True) * self.base_psf

    def index(self, ring: int, harmonic: int, sine: bool) -> int:
        return _harmonic_index(harmonic, sine) * self.rings + ring

    @cached_property
    def _offsets(self) -> np.ndarray:
        """Each pixel's offset from the centre, as the complex number row + i · col."""
        steps = np.arange(-self.radius, self.radius + 1)
        return steps[:, None] + 1j * steps


@dataclass(frozen=True)
class FieldTerms:
    """The terms of a field of PSFs over a frame of ``shape``."""

    basis: PSFBasis
    shape: Shape
    traits: TermTraits
    parts: TermParts

    @classmethod
    def complete(cls, basis: PSFBasis, shape: Shape) -> Self:
        """Every term of the three families."""
        traits: list[tuple[int, ...]] = []
        parts = []
        for ring, m in product(range(basis.rings), range(_MAX_HARMONIC + 1)):
            phases = (False, True) if m else (False,)
            for degree in range(_DEGREES):
                for sine in phases:
                    function = _DEGREES**2 + _DEGREES * _harmonic_index(m, sine) + degree
                    parts.append((len(traits), basis.index(ring, m, sine), function))
                traits.append((TermFamily.ROTATING, ring, m, degree, False))
            for sine, down, across in product(phases, range(_DEGREES), range(_DEGREES)):
                degree = down + across
                if degree > _MAX_DEGREE:
                    continue
                # A flip of the rows or the columns negates the term if its total parity is odd.
                asymmetric = (down + m + int(sine)) % 2 or (across + int(sine)) % 2
                family = TermFamily.FREE if degree else TermFamily.CONSTANT
                parts.append((len(traits), basis.index(ring, m, sine), _DEGREES * down + across))
                traits.append((family, ring, m, degree, asymmetric))
        parts.sort(key=lambda part: part[1])
        return cls(basis, shape, TermTraits(*np.array(traits).T), TermParts(*np.array(parts).T))

    def __len__(self) -> int:
        return len(self.traits.family)

    def subset(self, kept: np.ndarray) -> Self:
        """The terms in the mask ``kept``, numbered anew."""
        term, image, function = (indices[kept[self.parts.term]] for indices in self.parts)
        traits = TermTraits(*(trait[kept] for trait in self.traits))
        return replace(
            self, traits=traits, parts=TermParts(kept.cumsum()[term] - 1, image, function)
        )

    def functions(self, places: np.ndarray) -> np.ndarray:
        """The ``(n, functions)`` values of the functions of the place, at ``(n, 2)`` places.

        First come the products of a cosine of the row and a cosine of the column. Then come, for
        the rotating terms, those of a harmonic of the azimuth and a cosine of the field height.
        """
        half_frame = (np.array(self.shape) - 1) / 2
        down, across = _cosines(((places / half_frame - 1).T / _COSINE_SPAN + 1) / 2)
        cartesian = down[:, :, None] * across[:, None]

        points = (places - half_frame) @ (1, 1j) / np.hypot(*half_frame)
        height, azimuth = abs(points), np.angle(points)
        harmonics = [np.ones(len(places))]
        for m in range(1, _MAX_HARMONIC + 1):
            # The harmonics fade towards the axis, where a lens's PSF is round.
            harmonic = np.tanh(2 * height) ** min(m, 2) * np.exp(1j * m * azimuth)
            harmonics += [harmonic.imag, harmonic.real]
        polar = np.transpose(harmonics)[..., None] * _cosines(height / _COSINE_SPAN)[:, None]
        return np.concatenate([cartesian, polar], 1).reshape(len(places), -1)

    @property
    def sum_of_parts(self) -> sparse.csr_array:
        """The ``(terms, parts)`` matrix that adds up the parts of each term."""
        count = len(self.parts.term)
        return sparse.csr_array((np.ones(count), (self.parts.term, np.arange(count))))


@dataclass(frozen=True)
class ChartField:
    """A field of PSFs: the `PSFBasis.base_psf`, plus each of the terms times its coefficient."""

    terms: FieldTerms
    coefficients: np.ndarray

    def gather_psfs(self, places: np.ndarray) -> np.ndarray:
        """The ``(n, side, side)`` kernels with which the pixels at ``places`` gather light."""
        changes = np.tensordot(self.terms.functions(places), self._function_images, 1)
        return self.terms.basis.base_psf + changes

    def scatter_psfs(self, places: np.ndarray) -> np.ndarray:
        """The ``(n, side, side)`` images of point sources at ``places``, as an operator needs them.

        Tap u of the source at p is tap u of the kernel that gathers at p + u. Those kernels are
        interpolated over the box from 3×3 samples, by a parabola along each axis.
        """
        radius = self.terms.basis.radius
        u = np.linspace(-2, 2, 2 * radius + 1)
        lagrange = {-1: u * (u - 1) / 2, 0: 1 - u**2, 1: u * (u + 1) / 2}
        psfs = np.zeros((len(places), len(u), len(u)))
        for down, across in product(lagrange, repeat=2):
            samples = self.gather_psfs(places + np.multiply((down, across), radius / 2))
            psfs += np.outer(lagrange[down], lagrange[across]) * samples
        return psfs / psfs.sum((1, 2), keepdims=True)

    @cached_property
    def _function_images(self) -> np.ndarray:
        """The image that each of the `FieldTerms.functions` multiplies."""
        parts = self.terms.parts
        table = sparse.coo_array((self.coefficients[parts.term], (parts.function, parts.image)))
        return np.tensordot(table.toarray(), self.terms.basis.images, 1)


def _harmonic_index(harmonic: int, sine: bool) -> int:
    """The position in the sequence 1, sin φ, cos φ, sin 2φ, cos 2φ and so on."""
    return 2 * harmonic - 1 if sine else 2 * harmonic


def _cosines(x: np.ndarray) -> np.ndarray:
    return np.cos(np.pi * x[..., None] * np.arange(_DEGREES))
