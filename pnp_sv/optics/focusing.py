"""The light near an objective's focus, through layers of immersion, glass and sample."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import j0, j1, roots_legendre

_MOST_RAYS, _VALUES_AT_ONCE = 2**13, 2**21
_gauss_legendre = cache(roots_legendre)


@dataclass(frozen=True, kw_only=True)
class Objective:
    """An aplanatic objective that is free of aberration under the ``design`` coverslip.

    A coverslip is its index and its thickness. Lengths are in micrometres. A plane wave keeps
    s = n sin θ through all layers, and advances along the axis by w = √(n² − s²) in each. For a
    point at ``depth`` in the sample, with the focus driven ``z`` past the coverslip, its path is

        W(s) = depth · w_sample − z · w_immersion + (t w)_coverslip − (t w)_design

    (Gibson and Lanni, "Experimental test of an analytical model of aberration in an oil-immersion
    objective lens used in three-dimensional light microscopy"). Where s exceeds the sample's
    index, w is imaginary, so that only points at the coverslip fill that part of the aperture.
    """

    na: float
    immersion: float
    sample: float
    coverslip: tuple[float, float]
    design: tuple[float, float]

    @property
    def aperture(self) -> float:
        """The NA that light from deep in the sample can fill."""
        return min(self.na, self.sample)

    def slope(self, share: float = 1.0) -> float:
        """tan θ in the immersion, of the ray at this share of the aperture."""
        return math.tan(math.asin(share * self.aperture / self.immersion))

    def axial_period(self, wavelength: float) -> float:
        """The finest period along the axis: also the distance from focus to the first dark spot."""
        return wavelength / (self.immersion - math.sqrt(self.immersion**2 - self.aperture**2))

    def crossing(self, share: float, depth: float) -> float:
        """The ``z`` at which the rays at this share of the aperture are in focus: dW/ds = 0."""
        s = np.array(share * self.aperture)
        path = sum(thickness / _axial(index, s) for index, thickness in self._layers(depth))
        return float((path * _axial(self.immersion, s)).real)

    def intensity(
        self, wavelength: float, depth: float, z: np.ndarray, radii: np.ndarray
    ) -> np.ndarray:
        """The ``(z, radii)`` image of freely turning dipoles, in arbitrary units.

            h = |I₀|² + 2 |I₁|² + |I₂|²,    Iₘ = ∫ aₘ(s) Jₘ(k r s) exp(i k W) s ds / √cos θ

        with the aₘ from Fresnel's coefficients (Török and Varga, "Electromagnetic diffraction of
        light focused through a stratified medium"). By reciprocity, it is also the rate at which
        a circularly polarised beam excites them.
        """
        k = 2 * math.pi / wavelength
        s, ds = self._rays(k, depth, z, radii.max())
        indices = self.immersion, self.coverslip[0], self.sample
        w = [_axial(index, s) for index in indices]
        ts = tp = np.ones_like(w[0])
        for n1, n2, w1, w2 in zip(indices, indices[1:], w, w[1:], strict=False):
            ts = ts * 2 * w1 / (w1 + w2)
            tp = tp * 2 * n1 * n2 * w1 / (n2**2 * w1 + n1**2 * w2)
        cosine, sine = w[2] / self.sample, s / self.sample
        amplitudes = ts + tp * cosine, math.sqrt(2) * tp * sine, ts - tp * cosine
        waves = np.exp(1j * k * self._path(s, depth, z)) * s * ds / np.sqrt(w[0])
        fields = [np.vstack([(a * waves).real, (a * waves).imag]) for a in amplitudes]

        parts = []
        for part in np.array_split(radii, math.ceil(len(radii) * len(s) / _VALUES_AT_ONCE)):
            x = np.maximum(k * np.outer(s, part), 1e-9)
            first, second = j0(x), j1(x)
            bessels = first, second, 2 * second / x - first
            parts.append(sum((f @ j) ** 2 for f, j in zip(fields, bessels, strict=True)))
        return np.hstack(parts).reshape(2, len(z), -1).sum(0)

    def _layers(self, depth: float) -> list[tuple[float, float]]:
        return [(self.sample, depth), self.coverslip, (self.design[0], -self.design[1])]

    def _path(self, s: np.ndarray, depth: float, z: np.ndarray) -> np.ndarray:
        fixed = sum(thickness * _axial(index, s) for index, thickness in self._layers(depth))
        return fixed - np.outer(z, _axial(self.immersion, s))

    def _rays(self, k: float, depth: float, z: np.ndarray, radius: float) -> np.ndarray:
        """Gauss-Legendre points s and weights ds, enough for the phase at ``z`` and ``radius``.

        The integrand has a square root's corner at the critical angle. It is smooth in the angle
        itself below that, and in u, where s = n cosh u, above it.
        """
        n = min(self.sample, self.immersion)
        panels: list[tuple[np.ufunc, np.ufunc, float]]
        panels = [(np.sin, np.cos, math.asin(self.aperture / n))]
        if self.na > n:
            panels.append((np.cosh, np.sinh, math.acosh(self.na / n)))
        found = []
        for function, derivative, end in panels:
            s = n * function(np.linspace(0, end, 33))
            path = self._path(s, depth, np.array([z.min(), z.max()])).real
            turn = 32 * k * (abs(np.diff(path)) + radius * np.diff(s)).max()
            # The rule needs π points for a period of the phase; this gives four.
            count = 32 * math.ceil(turn / (16 * math.pi) + 0.75)
            if count > _MOST_RAYS:
                raise ValueError(
                    f"the wavefront spans {turn / (2 * math.pi):.0f} waves, too many to sample; "
                    "give depths and thicknesses in micrometres, or a smaller PSF"
                )
            nodes, weights = _gauss_legendre(count)
            u = end * (nodes + 1) / 2
            found.append([n * function(u), n * derivative(u) * weights * end / 2])
        return np.hstack(found)


def _axial(index: float, s: np.ndarray) -> np.ndarray:
    return np.sqrt(index**2 - s**2 + 0j)
