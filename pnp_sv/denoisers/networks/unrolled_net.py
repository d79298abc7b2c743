"""The conditioned network for images, which unrolled training builds.

The constants that scale its inputs are heuristics, and saved weights depend on them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pnp_sv.base.gradients import Scalar
from pnp_sv.denoisers.images import MIN_SIGMA, OPPONENT, mix_colours
from pnp_sv.denoisers.networks.band_net import ITERATE_ERROR_RATIO, BandNet
from pnp_sv.denoisers.networks.bands import (
    CELL_PIXELS,
    OCTAVES,
    grid_padding,
    octave_bands,
    signed_log,
    to_cells,
)
from pnp_sv.denoisers.networks.conditioning import Conditioning
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.denoisers.prior import Guide, Stage
from pnp_sv.kernels.cells import shuffle
from pnp_sv.kernels.convolution import convolve
from pnp_sv.kernels.pointwise import pointwise

_GUIDE_MAPS = 4
# The network cannot tell heights above the lower bound apart beyond this many σ.
_HIGHEST_LEVEL = 200


class UnrolledNet(BandNet):
    """A `BandNet` that reads the whole `Guide`, and that can sharpen as well as smooth.

    Beside the bands, it sees what the last data step changed, what the earlier iterations did, how
    far each pixel is above the lower bound, and which pixels were not measured. Beside removing a
    share of each fine band, it gives those bands and the data step's change a gain at each pixel.
    Without a guide it is a Gaussian denoiser.
    """

    conditioned = True

    def __init__(
        self, *, channels: int = 1, widths: Sequence[int] = (48, 64, 96), **settings: Any
    ) -> None:
        settings |= {"design": "unrolled", "tied": False}
        super().__init__(channels=channels, widths=widths, **settings)
        self.guide_head = nn.Conv2d(CELL_PIXELS * _GUIDE_MAPS * channels, widths[0], 3, bias=False)
        self.gains = nn.Conv2d(widths[0], CELL_PIXELS * OCTAVES * channels, 3)
        for weight in (self.guide_head.weight, *self.gains.parameters()):
            nn.init.zeros_(weight)
        self.conditioning = Conditioning(widths, axes=2)
        self.channels_last()

    @torch.no_grad()
    def start_from(self, other: Trainable) -> None:
        """A guided `BandNet` also hands over what it has learned of the guide."""
        super().start_from(other)
        if not (isinstance(other, BandNet) and other.guided):
            return
        width = min(len(self.head.bias), len(other.stage))  # type: ignore[arg-type]
        colours = min(self.channels, other.channels)
        change, _, _, unmeasured = self.guide_head.weight[:width].chunk(_GUIDE_MAPS, 1)
        change[:, : CELL_PIXELS * colours] = other.change.weight[:width, : CELL_PIXELS * colours]
        # The margin reads 1 there and 2 here, before `signed_log`.
        ratio = signed_log(torch.tensor(1.0)) / signed_log(torch.tensor(2.0))
        margin = other.beyond.weight[:width] * ratio / self.channels
        unmeasured.copy_(margin.repeat(1, self.channels, 1, 1))
        self.conditioning.start_linear(other.stage[:width], ITERATE_ERROR_RATIO)

    def penalty_factor(self, stage: Stage) -> Scalar:
        return self.conditioning.penalty_factor(stage)

    def forward(self, x: Tensor, sigma: Tensor | float, guide: Guide | None = None) -> Tensor:
        """Denoise ``(B, C, H, W)`` of any size, given one σ or one for each image."""
        sigma = torch.as_tensor(sigma, dtype=x.dtype, device=x.device)
        sigma, biases = self.conditioning(sigma.reshape(-1, 1, 1, 1).clamp_min(MIN_SIGMA), guide)
        padding, inside = grid_padding(x.shape[2:], self.multiple, guide)

        # The solver has divided the image by its noise map, which imprints that map on it. The
        # bands are therefore taken of the image itself, and divided afterwards.
        scale = guide.maps.scale if guide else x.new_ones(1, 1, 1, 1)
        unit = sigma * scale.mean(1, keepdim=True)
        bands = octave_bands(mix_colours(x * scale, OPPONENT)) / unit
        bands = bands.unflatten(1, (-1, OCTAVES))
        change = _in_units(guide.maps.change, scale, unit) if guide else torch.zeros_like(x)

        def maps() -> list[Tensor]:
            # A coarser band has less noise, and is amplified to match.
            amplification = torch.arange(1, OCTAVES + 1, device=x.device).view(-1, 1, 1)
            amplified = (bands * amplification).flatten(1, 2)
            if not guide:
                return [amplified, *[change] * _GUIDE_MAPS]
            progress = _in_units(guide.maps.progress, scale, unit)
            level = ((x * scale - guide.lower_bound) / unit).clamp_max(_HIGHEST_LEVEL) / 4
            return [amplified, 2 * change, progress, level, 2 * guide.maps.unmeasured]

        # Each layer's input is freed once it is used, which lowers the peak memory.
        outputs = self._first_layer(signed_log(to_cells(maps(), padding)))
        outputs = self._last_layer(self.encode_and_decode(outputs, biases))
        outputs = shuffle(outputs)[inside].to(x.dtype)
        shares, gains = outputs.unflatten(1, (2, -1, OCTAVES)).unbind(1)
        noise = _noise(change, *bands.unbind(2)[:-1], *shares.unbind(2), *gains.unbind(2))
        return x - unit / scale * mix_colours(noise, OPPONENT.T)

    def _first_layer(self, cells: Tensor) -> Tensor:
        """The layers that read the bands and the guide are one convolution."""
        weight = torch.cat([self.head.weight, self.guide_head.weight], 1)
        return convolve(cells, weight, self.head.bias)

    def _last_layer(self, features: Tensor) -> Tensor:
        """The layers that write the shares and the gains are one convolution."""
        layers: Any = self.tail, self.gains
        weight = torch.cat([layer.weight for layer in layers])
        return convolve(features, weight, torch.cat([layer.bias for layer in layers]))


def _in_units(difference: Tensor, scale: Tensor, unit: Tensor) -> Tensor:
    return mix_colours(difference * scale, OPPONENT) / unit


@pointwise
def _noise(change: Tensor, *maps: Tensor) -> Tensor:
    """The ``maps`` are the three fine bands, their logits, a correction, and then four gains."""
    bands, (*logits, correction), (*gains, change_gain) = maps[:3], maps[3:7], maps[7:]
    noise = correction - change_gain.tanh() * change
    for band, logit, gain in zip(bands, logits, gains, strict=True):
        noise = noise + (logit.sigmoid() - gain.tanh()) * band
    return noise
