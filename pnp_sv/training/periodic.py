"""Filters on a batch of periodic patches, with settings of their own for each patch."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fft import fft, fftfreq, irfftn, rfftn

from pnp_sv.training.draws import Draws


class PeriodicGrid:
    """The pixels of ``(B, C, *shape)`` patches. Transfer functions are laid out as by ``rfftn``.

    Attributes:
        offsets: Along each axis, the signed distance of each pixel from the first one.
        frequencies: Along each axis, the frequencies of a transfer function, in cycles a pixel.
        axes: The indices of the spatial axes.
    """

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.shape, self.axes = tuple(shape), tuple(range(-len(shape), 0))
        full = [
            fftfreq(side, device=device).view(-1, *(1,) * (-1 - axis))
            for side, axis in zip(shape, self.axes, strict=True)
        ]
        self.offsets = [(along * len(along)).round() for along in full]
        self.frequencies = [*full[:-1], full[-1][: shape[-1] // 2 + 1].abs()]

    def spectrum(self, image: Tensor) -> Tensor:
        return rfftn(image, dim=self.axes)

    def image(self, spectrum: Tensor) -> Tensor:
        return irfftn(spectrum, self.shape, self.axes)

    def filter(self, image: Tensor, transfer: Tensor) -> Tensor:
        return self.image(self.spectrum(image) * transfer)

    def gaussian(self, sigma: Any, aspect: float = 1.0) -> Tensor:
        """The transfer function of a sampled Gaussian. In a volume it is round in space."""
        factors = []
        for axis, offsets, frequencies in zip(
            self.axes, self.offsets, self.frequencies, strict=True
        ):
            width = (sigma + 1e-3) / (aspect if axis == -3 else 1)
            taps = torch.exp(-((offsets / width) ** 2) / 2)
            transfer = fft(taps / taps.sum(axis, keepdim=True), dim=axis).real
            factors.append(transfer.narrow(axis, 0, len(frequencies)))
        return reduce(torch.mul, factors)

    def smooth(self, image: Tensor, sigma: Any, aspect: float = 1.0) -> Tensor:
        return self.filter(image, self.gaussian(sigma, aspect))

    def random_field(self, draws: Draws, sigma: Any, aspect: float = 1.0) -> Tensor:
        """White noise that is smoothed by a Gaussian, with zero mean and unit variance."""
        field = self.smooth(draws.normal(sides=self.shape), sigma, aspect)
        deviation, mean = torch.std_mean(field, self.axes, keepdim=True)
        return (field - mean) / (deviation + 1e-12)

    def psf_area(self, transfer: Tensor) -> Tensor:
        """The noise-equivalent area 1 / Σk² of PSFs of unit sum."""
        return (1 / self.image(transfer).square().sum(self.axes, keepdim=True)).clamp_min(1)

    def psf_radius(self, transfer: Tensor) -> Tensor:
        """The radius that `ForwardModel.psf_radius` defines."""
        return self.psf_area(transfer) ** (1 / len(self.shape)) / math.sqrt(math.pi)
