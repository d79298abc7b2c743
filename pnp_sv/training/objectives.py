"""What a restoring network is trained to lower: its error, or the losses of Pix2Pix or CycleGAN.

An adversarial objective is one sum, in which the critic's loss reaches only the critic, and the
generator's only the generator. Both then step together, in the one trainer.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from pnp_sv.networks.generators import PatchCritic, ResidualGenerator
from pnp_sv.training.pairs import Frames

Restore = Callable[[Tensor], Tensor]
Draw = Callable[[], Frames]

# No frame counts as better than 60 dB, or a blank one would rule the loss.
_SMALLEST_ERROR = 1e-6
# The papers' weights, for images in [−1, 1].
_PIXELS, _CYCLE = 100, 10


def psnr(restore: Restore, frames: Frames) -> Tensor:
    error = restore(frames.blurred) - frames.sharp
    return -10 * (error.square().mean((1, 2, 3)) + _SMALLEST_ERROR).log10().mean()


class Objective(nn.Module):
    """The PSNR, as in the thesis. Any weights of an objective are trained, and then dropped."""

    def forward(self, restore: Restore, draw: Draw) -> Tensor:
        return -psnr(restore, draw())


class Conditional(Objective):
    """Pix2Pix: the L1 error, and the cross-entropy of a critic that also sees the measurement."""

    def __init__(self, channels: int, *, width: int, depth: int) -> None:
        super().__init__()
        self.critic = PatchCritic(2 * channels, width)

    def forward(self, restore: Restore, draw: Draw) -> Tensor:
        x, y = draw()
        restored = restore(y)
        real, fake = (_signed(torch.cat([y, image], 1)) for image in (x, restored))
        return _PIXELS * _distance(restored, x) + _contest(self.critic, real, fake, _cross_entropy)


class Cycle(Objective):
    """CycleGAN: a second generator blurs, each undoes the other, and no frame meets its partner."""

    def __init__(self, channels: int, *, width: int, depth: int) -> None:
        super().__init__()
        self.blurrer = ResidualGenerator(channels, channels, width=width, depth=depth)
        self.sharp_critic, self.blur_critic = (PatchCritic(channels, width) for _ in range(2))

    def forward(self, restore: Restore, draw: Draw) -> Tensor:
        def blur(image: Tensor) -> Tensor:
            return image + self.blurrer(_signed(image)) / 2

        x, y = draw().sharp, draw().blurred
        restored, blurred = restore(y), blur(x)
        loss = _CYCLE * (_distance(blur(restored), y) + _distance(restore(blurred), x))
        loss = loss + _contest(self.sharp_critic, _signed(x), _signed(restored), _squares)
        return loss + _contest(self.blur_critic, _signed(y), _signed(blurred), _squares)


def _contest(
    critic: nn.Module, real: Tensor, fake: Tensor, miss: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """The critic learns to score ``real`` 1 and ``fake`` 0, and the generator to be scored 1."""
    frozen = {name: weight.detach() for name, weight in critic.named_parameters()}
    fooling = miss(functional_call(critic, frozen, fake), 1)
    return fooling + (miss(critic(real), 1) + miss(critic(fake.detach()), 0)) / 2


def _cross_entropy(scores: Tensor, label: int) -> Tensor:
    return F.softplus(-scores if label else scores).mean()


def _squares(scores: Tensor, label: int) -> Tensor:
    return (scores - label).square().mean()


def _signed(image: Tensor) -> Tensor:
    return 2 * image - 1


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return (_signed(a) - _signed(b)).abs().mean()
