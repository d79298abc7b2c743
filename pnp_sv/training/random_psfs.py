"""Random PSFs for training, each with a true one that differs from it as a real instrument's does.

Their ranges are heuristics, meant to cover those of real instruments. An ``error`` of 1 is that of
a typical computed or calibrated PSF, whose width is off by about a tenth.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import fftfreq, ifft2

from pnp_sv.base.filters import FWHM_PER_SIGMA
from pnp_sv.training.draws import Draws
from pnp_sv.training.periodic import PeriodicGrid

#: An image's scene and its PSF are drawn on a grid with this many points for each pixel's side.
OVERSAMPLING = 2
_PATH_POINTS = 96
_ABERRATIONS = 8
# A volume's pupil is sampled so finely that its light wraps round only after this many pixels.
_PUPIL_SIDE = 128


@dataclass(frozen=True, kw_only=True)
class ImageOptics:
    """A batch of PSFs. Each convolves a pupil's, a stable law's, and a disc or a path.

    Lengths are in the sensor's pixels. A part whose size is 0 does nothing.

    Attributes:
        airy_width: The FWHM that the pupil would give without its ``aberrations``, in waves.
        exponent: The pupil's PSF is raised to this power, which is up to 2 in a confocal.
        stable_width: About the FWHM of the law exp(−fᵖ), where p is the ``stable_index``. That is 2
            for a Gaussian, 5/3 for seeing, and less for a Moffat profile's wide wings.
        path: The ``(B, points)`` positions of a camera's shake, as complex numbers.
        zoom, stretch: The PSF is mapped by z ↦ zoom · z + stretch · z̄ in the complex plane.
        halo: The share of the light that is scattered over a Gaussian of σ = ``halo_width``.
    """

    airy_width: Tensor
    aberrations: Tensor
    exponent: Tensor
    stable_width: Tensor
    stable_index: Tensor
    disc_radius: Tensor
    path: Tensor
    zoom: Tensor
    stretch: Tensor
    halo: Tensor
    halo_width: Tensor

    @classmethod
    def draw(cls, draws: Draws, is_specimen: Tensor) -> Self:
        """Specimens are seen mostly through microscopes and telescopes, and others by cameras."""
        shares = [(0.55, 0.1), (0.13, 0.38), (0.26, 0.26), (0.05, 0.12), (0.01, 0.14)]
        microscope, lens, spot, defocus, shake = draws.one_of(
            [torch.where(is_specimen, *pair) for pair in shares]
        )
        usual_width = draws.log_uniform(2, 6)
        width = torch.where(draws.chance(0.5), usual_width, draws.log_uniform(0.7, 12))
        width = torch.where(draws.chance(0.03), 0.3, width)  # These hardly blur at all.

        # A wave of aberration spreads the light over a radius of about four Airy widths.
        airy_width = microscope * width + lens * draws.log_uniform(0.7, 2.5)
        lens_waves = draws.log_uniform(0.8, 7) / (4 * airy_width.clamp_min(0.7))
        waves = torch.where(lens, lens_waves, draws.chance(0.4) * draws.uniform(0, 0.2))
        each = draws.for_each(_ABERRATIONS)
        typical = torch.tensor([0.8, 0.5, 0.5, 0.4, 0.4, 0.5, 0.15, 0.15]).view(-1, 1, 1)

        jitter = draws.chance(0.4) * draws.uniform(0, 0.4) * width.clamp_max(3)
        # A shaking camera turns at random. Some hardly turn, and give a straight line.
        points = draws.for_each(_PATH_POINTS)
        turning = draws.chance(0.7) * draws.uniform(0, 0.5)
        heading = draws.uniform(0, math.tau) + points.normal(turning).cumsum(1)
        speed = points.normal(turning / 3).cumsum(1).exp()
        path = torch.polar(speed / speed.sum(1, keepdim=True), heading).cumsum(1)
        length = shake * draws.uniform(3, 20) * (1 + 3 * turning)
        return cls(
            airy_width=airy_width,
            aberrations=each.normal(waves * typical.to(waves)),
            exponent=1 + microscope * draws.chance(0.4) * draws.uniform(),
            stable_width=torch.where(spot, width, jitter + shake * draws.uniform(0, 1.5)),
            stable_index=draws.uniform(1.1, 2.6).clamp_max(2),
            disc_radius=defocus * width / 2 * draws.uniform(1, 1.5),
            path=length * (path - path.mean(1, keepdim=True)),
            zoom=torch.ones_like(width),
            stretch=draws.chance(0.5) * _complex_normal(draws, 0.1),
            halo=draws.chance(0.2) * draws.uniform(0, 0.3),
            halo_width=(width * draws.uniform(1, 4)).clamp_max(16),
        )

    def with_error(self, draws: Draws, error: Tensor) -> Self:
        """The true PSFs, if these are the stated ones. Real ones are wider more often than not."""
        return replace(
            self,
            aberrations=self.aberrations + draws.for_each(_ABERRATIONS).normal(0.06 * error),
            stable_index=(self.stable_index + draws.normal(0.1 * error)).clamp(0.9, 2),
            zoom=torch.exp(error * (0.02 + draws.normal(0.08))),
            stretch=self.stretch + _complex_normal(draws, 0.025 * error),
            halo=(self.halo + draws.normal(0.08 * error)).clamp(0, 0.6),
        )

    def transfer(self, fine: PeriodicGrid) -> Tensor:
        """The transfer functions on an oversampled grid, with the blur of a pixel's area."""
        rows, columns = (OVERSAMPLING * along for along in fine.frequencies)
        frequency = self._mapped(torch.complex(*torch.broadcast_tensors(rows, columns))).abs()
        stable_sigma = self.stable_width / FWHM_PER_SIGMA
        # The factor keeps the FWHM about the same at any index.
        scaled = math.sqrt(2) * math.pi * stable_sigma * frequency * (2 / self.stable_index) ** 0.8
        core = torch.exp(-(scaled**self.stable_index))
        halo = torch.exp(-2 * (math.pi * self.halo_width * frequency) ** 2)
        parts = fine.spectrum(self._diffraction(fine)) * fine.spectrum(self._geometry(fine))
        return parts * core * (1 + self.halo * (halo - 1)) * pixel_transfer(fine)

    def _diffraction(self, fine: PeriodicGrid) -> Tensor:
        rows, columns = (
            OVERSAMPLING * offsets / side
            for offsets, side in zip(fine.offsets, fine.shape, strict=True)
        )
        frequency = self._mapped(torch.complex(*torch.broadcast_tensors(rows, columns)))
        # With no width, the pupil passes every frequency alike, and its PSF is a point.
        pupil = _pupil(2 * self.airy_width * frequency, self.aberrations * (self.airy_width > 0))
        return _normalised(ifft2(pupil).abs() ** (2 * self.exponent))

    def _geometry(self, fine: PeriodicGrid) -> Tensor:
        """The disc or the path, either of which may be a point."""
        rows, columns = torch.broadcast_tensors(*fine.offsets)
        position = torch.complex(rows, columns)
        distance = (position - self.stretch * position.conj()).abs() / self.zoom
        disc = (OVERSAMPLING * self.disc_radius + 0.5 - distance).clamp(0, 1)
        points = OVERSAMPLING * self._mapped(self.path).flatten(1)
        height, width = fine.shape
        index = points.real.round().long() % height * width + points.imag.round().long() % width
        path = (
            torch.zeros_like(disc).flatten(1).scatter_add_(1, index, torch.ones_like(points.real))
        )
        return _normalised(torch.where(self.disc_radius > 0, disc, path.view_as(disc)))

    def _mapped(self, z: Tensor) -> Tensor:
        return self.zoom * (z + self.stretch * z.conj())


@dataclass(frozen=True, kw_only=True)
class VolumeOptics:
    """A batch of the 3-D PSFs of microscopes, by scalar diffraction. Lengths are in lateral pixels.

    Attributes:
        pupil_radius: NA over the wavelength, in cycles a pixel.
        sine: NA over the refractive index.
        aberrations: In waves.
        confocality: The power of the excitation's PSF in the product. It is 0 in wide-field.
        pinhole: The σ of the pinhole, in units of the wavelength over NA.
        sheet: 1 / σ of a sheet of light, along Z.
    """

    pupil_radius: Tensor
    sine: Tensor
    aberrations: Tensor
    confocality: Tensor
    pinhole: Tensor
    sheet: Tensor

    @classmethod
    def draw(cls, draws: Draws, aspect: float, wide_field: float) -> Self:
        """``wide_field`` is the share of microscopes that have no optical sectioning."""
        _, confocal, sheet = draws.one_of([wide_field, 0.75 * (1 - wide_field), None])
        typical = torch.tensor([0.05, 0.05, 0.05, 0.05, 0.05, 0.6, 0.03, 0.03]).view(-1, 1, 1, 1)
        waves = draws.chance(0.7) * draws.uniform(0, 1.3)
        # Nyquist's rate is a radius of 0.25, and deep voxels mostly go with small pixels.
        pupil_radius = 0.25 * draws.log_uniform(0.5, 1.7) * (2.5 / aspect) ** 0.4
        pupil_radius = pupil_radius * (1 - 0.25 * confocal)
        return cls(
            pupil_radius=pupil_radius.clamp_max(0.48),
            sine=draws.uniform(0.5, 0.97),
            aberrations=draws.for_each(_ABERRATIONS).normal(waves * typical.to(waves)),
            confocality=confocal * draws.uniform(0.8, 1.3),
            pinhole=draws.log_uniform(0.1, 0.8),
            sheet=sheet * pupil_radius / draws.log_uniform(0.7, 3),
        )

    def with_error(self, draws: Draws, error: Tensor) -> Self:
        """The true PSFs, if these are the stated ones."""
        typical = torch.tensor([0.04, 0.05, 0.05, 0.05, 0.05, 0.3, 0.03, 0.03]).view(-1, 1, 1, 1)
        change = draws.for_each(_ABERRATIONS).normal(error * typical.to(error))
        return replace(
            self,
            pupil_radius=self.pupil_radius * torch.exp(-error * (0.02 + draws.normal(0.05))),
            sine=(self.sine * draws.normal(0.04 * error).exp()).clamp_max(0.98),
            aberrations=self.aberrations + change,
            pinhole=self.pinhole * draws.normal(0.2 * error).exp(),
            sheet=self.sheet * draws.normal(0.1 * error).exp(),
        )

    def transfer(self, grid: PeriodicGrid, reach: tuple[int, ...], aspect: float) -> Tensor:
        """The transfer functions of the PSFs, cut off beyond this ``reach`` along each axis."""
        device = self.sine.device
        along = fftfreq(_PUPIL_SIDE, device=device)
        position = (
            torch.complex(*torch.broadcast_tensors(along[:, None], along)) / self.pupil_radius
        )
        depth = aspect * torch.arange(-reach[0], reach[0] + 1, device=device).view(-1, 1, 1)
        cosine = (1 - (self.sine * position.abs()) ** 2).clamp_min(0).sqrt()
        defocus = math.tau * depth * self.pupil_radius / self.sine * cosine
        field = _pupil(position, self.aberrations) * torch.polar(torch.ones_like(defocus), defocus)
        psf = ifft2(field).abs().square()

        plane = PeriodicGrid((_PUPIL_SIDE,) * 2, device)
        detected = plane.smooth(psf, (self.confocality > 0) * self.pinhole / self.pupil_radius)
        psf = detected.clamp_min(0) * psf**self.confocality
        psf = psf * torch.exp(-((depth * self.sheet) ** 2) / 2)

        box = psf.roll(reach[1:], (-2, -1))[..., : 2 * reach[1] + 1, : 2 * reach[2] + 1]
        sides = zip(grid.shape[::-1], box.shape[::-1], strict=False)
        padded = F.pad(box, [n for side, taps in sides for n in (0, side - taps)])
        return grid.spectrum(_normalised(padded.roll([-n for n in reach], grid.axes)))


def pixel_transfer(fine: PeriodicGrid) -> Tensor:
    """The transfer function of a mean over one of the sensor's pixels, on the oversampled grid."""
    rows, columns = fine.frequencies
    return (torch.cos(math.pi * rows) * torch.cos(math.pi * columns)) ** 2


def on_sensor(fine_image: Tensor) -> Tensor:
    """Sample an oversampled image at the centres of the sensor's pixels."""
    return fine_image[..., ::OVERSAMPLING, ::OVERSAMPLING]


def sensor_transfer(fine_transfer: Tensor, fine: PeriodicGrid, grid: PeriodicGrid) -> Tensor:
    """The transfer function of the PSF that the sensor would record of a point."""
    return grid.spectrum(_normalised(on_sensor(fine.image(fine_transfer)).clamp_min(0)))


def _pupil(position: Tensor, aberrations: Tensor) -> Tensor:
    """The field at complex positions in the unit disc.

    The aberrations are defocus, two of astigmatism, two of coma, spherical, and two of trefoil.
    Coma is balanced by tilt and spherical aberration by defocus, which keeps the PSF centred.
    """
    radius = position.abs()
    squared, inside = radius.clamp_max(1.1) ** 2, position / (radius / 1.1).clamp_min(1)
    defocus, *pairs, spherical, trefoil_x, trefoil_y = aberrations.split(1, 1)
    astigmatism, coma = torch.complex(*pairs[:2]), torch.complex(*pairs[2:])
    trefoil = torch.complex(trefoil_x, trefoil_y)
    angular = inside * (coma * (squared - 2 / 3) * 1.5 + inside * (astigmatism + inside * trefoil))
    waves = squared * (defocus + 1.5 * spherical * (squared - 1)) + angular.real
    return torch.polar((0.5 + 20 * (1 - radius)).clamp(0, 1), math.tau * waves)


def _complex_normal(draws: Draws, deviation: Tensor | float) -> Tensor:
    return torch.complex(draws.normal(deviation), draws.normal(deviation))


def _normalised(psfs: Tensor) -> Tensor:
    return psfs / psfs.sum(tuple(range(2, psfs.ndim)), keepdim=True)
