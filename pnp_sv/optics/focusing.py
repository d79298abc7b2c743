"""Vectorial diffraction near an objective's focus, through immersion, coverslip and sample."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.special import j0, j1, roots_legendre

# These two limits bound the time and the memory of one integral.
_MAX_QUADRATURE_POINTS = 2**13
_BESSEL_VALUES_PER_CHUNK = 2**21

_gauss_legendre = cache(roots_legendre)


@dataclass(frozen=True, kw_only=True)
class ObjectiveLens:
    """An aplanatic objective that is free of aberration under the ``design`` coverslip.

    ``immersion`` and ``sample`` are refractive indices, and each coverslip is an index and a
    thickness t. Lengths are in micrometres. A plane wave keeps s = n sin θ through all layers, and
    advances along the axis by w = √(n² − s²) in each. For a point at ``depth`` in the sample, with
    the focus driven ``z`` past the coverslip, its optical path difference is

        W(s) = depth · w_sample − z · w_immersion + (t w)_coverslip − (t w)_design

    (Gibson and Lanni, "Experimental test of an analytical model of aberration in an oil-immersion
    objective lens used in three-dimensional light microscopy"). Where s exceeds the sample's
    index, the wave is evanescent, so only points at the coverslip fill that part of the aperture.
    """

    na: float
    immersion: float
    sample: float
    coverslip: tuple[float, float]
    design: tuple[float, float]

    @property
    def effective_na(self) -> float:
        """The NA that light from deep in the sample can fill."""
        return min(self.na, self.sample)

    def ray_slope(self, pupil_radius: float) -> float:
        """tan θ in the immersion, for the ray at this fraction of the effective NA."""
        return math.tan(math.asin(pupil_radius * self.effective_na / self.immersion))

    def axial_period(self, wavelength: float) -> float:
        """The finest period along the axis, which is also the distance to the first axial zero."""
        return wavelength / (self.immersion - math.sqrt(self.immersion**2 - self.effective_na**2))

    def ray_focus(self, pupil_radius: float, depth: float) -> float:
        """The ``z`` at which rays at this fraction of the effective NA are in focus: dW/ds = 0."""
        s = np.array(pupil_radius * self.effective_na)
        path = sum(thickness / _axial_index(index, s) for index, thickness in self._layers(depth))
        return float((path * _axial_index(self.immersion, s)).real)

    def intensity(
        self, wavelength: float, depth: float, z: np.ndarray, radii: np.ndarray
    ) -> np.ndarray:
        """The ``(z, radii)`` image of freely rotating dipoles, in arbitrary units.

            h = |I₀|² + 2 |I₁|² + |I₂|²,    Iₘ = ∫ aₘ(s) Jₘ(k r s) exp(i k W) s ds / √cos θ

        The aₘ come from Fresnel's coefficients (Török and Varga, "Electromagnetic diffraction of
        light focused through a stratified medium"). By reciprocity, h is also the rate at which
        a circularly polarised beam excites the dipoles.
        """
        k = 2 * math.pi / wavelength
        s, ds = self._quadrature(k, depth, z, radii.max())
        indices = self.immersion, self.coverslip[0], self.sample
        w = [_axial_index(index, s) for index in indices]

        # Fresnel's transmission coefficients for s and p polarisation multiply at each interface.
        ts = tp = np.ones_like(w[0])
        for (n1, w1), (n2, w2) in pairwise(zip(indices, w, strict=True)):
            ts = ts * 2 * w1 / (w1 + w2)
            tp = tp * 2 * n1 * n2 * w1 / (n2**2 * w1 + n1**2 * w2)
        cosine, sine = w[2] / self.sample, s / self.sample
        amplitudes = ts + tp * cosine, math.sqrt(2) * tp * sine, ts - tp * cosine
        waves = np.exp(1j * k * self._path_difference(s, depth, z)) * s * ds / np.sqrt(w[0])
        # Stacking the real part on the imaginary one keeps the matrix products real.
        integrands = [np.vstack([(a * waves).real, (a * waves).imag]) for a in amplitudes]

        squares = []
        chunk_count = math.ceil(len(radii) * len(s) / _BESSEL_VALUES_PER_CHUNK)
        for chunk in np.array_split(radii, chunk_count):
            x = np.maximum(k * np.outer(s, chunk), 1e-9)
            bessel0, bessel1 = j0(x), j1(x)
            bessels = bessel0, bessel1, 2 * bessel1 / x - bessel0
            squares.append(sum((f @ j) ** 2 for f, j in zip(integrands, bessels, strict=True)))
        return np.hstack(squares).reshape(2, len(z), -1).sum(0)

    def _layers(self, depth: float) -> list[tuple[float, float]]:
        """The index and thickness of each term of W that does not depend on the focus drive."""
        design_index, design_thickness = self.design
        return [(self.sample, depth), self.coverslip, (design_index, -design_thickness)]

    def _path_difference(self, s: np.ndarray, depth: float, z: np.ndarray) -> np.ndarray:
        """W as a complex ``(z, s)`` array."""
        fixed = sum(thickness * _axial_index(index, s) for index, thickness in self._layers(depth))
        return fixed - np.outer(z, _axial_index(self.immersion, s))

    def _quadrature(self, k: float, depth: float, z: np.ndarray, radius: float) -> np.ndarray:
        """Gauss-Legendre points s and weights ds, enough for the phase at ``z`` and ``radius``.

        The integrand has a square-root singularity at the critical angle. Substituting s = n sin u
        below that angle, and s = n cosh u above it, gives two panels that are smooth in u.
        """
        n = min(self.sample, self.immersion)
        panels: list[tuple[np.ufunc, np.ufunc, float]]
        panels = [(np.sin, np.cos, math.asin(self.effective_na / n))]
        if self.na > n:
            panels.append((np.cosh, np.sinh, math.acosh(self.na / n)))
        rules = []
        for substitution, derivative, end in panels:
            # The steepest of 32 intervals bounds the radians that the phase turns in the panel.
            s = n * substitution(np.linspace(0, end, 33))
            path = self._path_difference(s, depth, np.array([z.min(), z.max()])).real
            radians = 32 * k * (abs(np.diff(path)) + radius * np.diff(s)).max()
            # The rule needs π points for each period of the phase, and gets over four. Rounding
            # to a multiple of 32 lets the cached rules be reused.
            count = 32 * math.ceil(radians / (16 * math.pi) + 0.75)
            if count > _MAX_QUADRATURE_POINTS:
                raise ValueError(
                    f"the wavefront spans {radians / (2 * math.pi):.0f} waves, too many to sample; "
                    "give depths and thicknesses in micrometres, or a smaller PSF"
                )
            nodes, weights = _gauss_legendre(count)
            u = end * (nodes + 1) / 2
            rules.append([n * substitution(u), n * derivative(u) * weights * end / 2])
        return np.hstack(rules)


def _axial_index(index: float, s: np.ndarray) -> np.ndarray:
    """w = n cos θ, which is imaginary for an evanescent wave."""
    return np.sqrt(index**2 - s**2 + 0j)
