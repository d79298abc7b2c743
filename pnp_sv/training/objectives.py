"""The losses of a restoration network: its PSNR, or the losses of Pix2Pix or CycleGAN.

An adversarial objective is one sum, in which the critic's loss reaches only the critic, and the
generator's only the generator. Both can then step together, in the ordinary training loop.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from pnp_sv.networks.generators import PatchCritic, ResidualGenerator
from pnp_sv.training.pairs import FramePairs

#: A function from blurred ``(B, C, H, W)`` frames to restored ones.
Restore = Callable[[Tensor], Tensor]
#: A function that returns a new random batch at each call.
DrawBatch = Callable[[], FramePairs]

# This is added to the MSE, which caps the PSNR at 60 dB. A blank frame would dominate otherwise.
_MSE_FLOOR = 1e-6
# These are the weights of the L1 terms in the papers, for images in [−1, 1].
_PIX2PIX_L1_WEIGHT, _CYCLE_L1_WEIGHT = 100, 10
_FAKE, _REAL = 0, 1


def mean_psnr(restore: Restore, frames: FramePairs) -> Tensor:
    """The PSNR in dB of the restored frames, averaged over the batch."""
    error = restore(frames.blurred) - frames.sharp
    return -10 * (error.square().mean((1, 2, 3)) + _MSE_FLOOR).log10().mean()


class Objective(nn.Module):
    """The negative PSNR, as in ShiVaNet's thesis.

    A subclass may have weights, such as a critic's. They are trained with the network, and are not
    saved with it.
    """

    def forward(self, restore: Restore, draw: DrawBatch) -> Tensor:
        return -mean_psnr(restore, draw())


class Pix2PixObjective(Objective):
    """The L1 error, plus the cross-entropy of a critic that also sees the measurement."""

    def __init__(self, channels: int, *, width: int, depth: int) -> None:
        super().__init__()
        self.critic = PatchCritic(2 * channels, width)

    def forward(self, restore: Restore, draw: DrawBatch) -> Tensor:
        sharp, blurred = draw()
        restored = restore(blurred)
        real = _to_signed(torch.cat([blurred, sharp], 1))
        fake = _to_signed(torch.cat([blurred, restored], 1))
        pixel_loss = _PIX2PIX_L1_WEIGHT * _l1_distance(restored, sharp)
        return pixel_loss + _adversarial_loss(self.critic, real, fake, _cross_entropy)


class CycleGANObjective(Objective):
    """A second generator learns to blur, and each must undo the other. The frames are unpaired."""

    def __init__(self, channels: int, *, width: int, depth: int) -> None:
        super().__init__()
        self.blurrer = ResidualGenerator(channels, channels, width=width, depth=depth)
        self.sharp_critic = PatchCritic(channels, width)
        self.blur_critic = PatchCritic(channels, width)

    def forward(self, restore: Restore, draw: DrawBatch) -> Tensor:
        sharp = draw().sharp
        blurred = draw().blurred
        fake_sharp = restore(blurred)
        fake_blurred = self._blur(sharp)
        blurred_cycle = _l1_distance(self._blur(fake_sharp), blurred)
        sharp_cycle = _l1_distance(restore(fake_blurred), sharp)
        loss = _CYCLE_L1_WEIGHT * (blurred_cycle + sharp_cycle)
        for critic, real, fake in [
            (self.sharp_critic, sharp, fake_sharp),
            (self.blur_critic, blurred, fake_blurred),
        ]:
            loss = loss + _adversarial_loss(
                critic, _to_signed(real), _to_signed(fake), _squared_error
            )
        return loss

    def _blur(self, image: Tensor) -> Tensor:
        return image + self.blurrer(_to_signed(image)) / 2


def _adversarial_loss(
    critic: nn.Module, real: Tensor, fake: Tensor, criterion: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """The critic learns to tell ``real`` from ``fake``, and the generator to pass for real."""
    frozen = {name: weight.detach() for name, weight in critic.named_parameters()}
    generator_loss = criterion(functional_call(critic, frozen, fake), _REAL)
    critic_loss = (criterion(critic(real), _REAL) + criterion(critic(fake.detach()), _FAKE)) / 2
    return generator_loss + critic_loss


def _cross_entropy(logits: Tensor, label: int) -> Tensor:
    return F.softplus(-logits if label == _REAL else logits).mean()


def _squared_error(scores: Tensor, label: int) -> Tensor:
    return (scores - label).square().mean()


def _to_signed(image: Tensor) -> Tensor:
    """Map [0, 1] to the range [−1, 1] that the papers use."""
    return 2 * image - 1


def _l1_distance(first: Tensor, second: Tensor) -> Tensor:
    return (_to_signed(first) - _to_signed(second)).abs().mean()
