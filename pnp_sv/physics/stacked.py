"""Several sensors that see one scene, each from a slightly different place."""

from collections.abc import Sequence
from functools import cached_property
from operator import call

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.physics.boundary import Boundary, Shape
from pnp_sv.physics.model import BlurModel, ForwardModel
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.power import Linear, Power, VolumePower

# A fraction of a pixel is interpolated by the polynomial through this many pixels each way.
_REACH = 4


class Moved(BlurOperator):
    """A ``part`` whose sensor shows at p + ``shift`` what a frame of ``shape`` shows at p.

    Its pixels are renumbered by the whole part of the shift, so that they lie on that frame, and
    those that it lacks are 0. The fraction moves the scene, since moving pixels would smooth their
    noise and spread their faults. The part's ``gain`` is divided out.
    """

    def __init__(
        self,
        part: BlurOperator,
        shift: Sequence[float] | np.ndarray,
        shape: Shape,
        gain: float = 1.0,
    ) -> None:
        steps, taps = np.round(shift).astype(int), np.array(part.psf_shape)
        kernels = [_lagrange(-fraction) for fraction in np.subtract(shift, steps)]
        widths = taps // 2 * 2 + [len(kernel) for kernel in kernels]
        super().__init__(shape=shape, psf_shape=tuple(widths.tolist()), channels=part.channels)
        self.part, self.gain, self.steps, self.kernels = part, gain, steps, kernels
        self.corner = taps // 2 - (taps - 1) // 2 - steps

    def source(self, scene: Tensor) -> Tensor:
        """The scene on the part's own pixels."""
        return window(_filtered(scene, self.kernels), self.corner, self.part.margin.scene)

    def observe(self, scene: Tensor) -> Tensor:
        return window(self.part.observe(self.source(scene)), self.steps, self.shape) / self.gain

    def backproject(self, frame: Tensor) -> Tensor:
        own = self.part.backproject(window(frame / self.gain, -self.steps, self.part.shape))
        spare = np.array([len(kernel) - 1 for kernel in self.kernels])
        inner = window(own, -self.corner, self.margin.scene - spare)
        padded = centred(inner, self.margin.scene + spare)
        return _filtered(padded, [kernel[::-1] for kernel in self.kernels])

    def psfs_at(self, points: np.ndarray) -> Tensor:
        psfs = self.part.psfs_at((points + self.steps).clip(0, np.array(self.part.shape) - 1))
        sides = [n + len(k) - 1 for n, k in zip(self.psf_shape, self.kernels, strict=True)]
        return _filtered(centred(psfs, sides), self.kernels) / self.gain

    def variation_length(self) -> tuple[float, ...]:
        return self.part.variation_length()

    def placed(self, own: np.ndarray) -> np.ndarray:
        """A ``(C, *space)`` map over the part's sensor, on this frame. Its border continues."""
        for axis, (step, n) in enumerate(zip(self.steps, self.shape, strict=True), 1):
            own = own.take(np.arange(n) + step, axis, mode="clip")
        return own

    def returned(self, image: np.ndarray) -> np.ndarray:
        """The inverse of `placed`, with NaN at the part's pixels that this frame lacks."""
        parts = torch.from_numpy(image), torch.ones(self.shape, dtype=torch.bool)
        own, there = (window(part, -self.steps, self.part.shape).numpy() for part in parts)
        return np.where(there, own, np.nan)

    @cached_property
    def inside(self) -> np.ndarray:
        """The pixels of this frame that the part has."""
        return window(torch.ones(self.part.shape, dtype=torch.bool), self.steps, self.shape).numpy()


class Stacked(BlurOperator):
    """From a scene of C channels to the frames of K ``parts``, as K·C channels."""

    def __init__(self, parts: Sequence[Moved], boundary: Boundary = "open") -> None:
        taps = tuple(np.max([part.psf_shape for part in parts], 0).tolist())
        super().__init__(shape=parts[0].shape, psf_shape=taps, boundary=boundary)
        self.parts, self.voxel_size = tuple(parts), parts[0].part.voxel_size

    def observe(self, scene: Tensor) -> Tensor:
        return torch.cat([p.observe(centred(scene, p.margin.scene)) for p in self.parts], 1)

    def backproject(self, frame: Tensor) -> Tensor:
        pairs = zip(self.parts, frame.chunk(len(self.parts), 1), strict=True)
        scenes = (centred(part.backproject(own), self.margin.scene) for part, own in pairs)
        return sum(scenes, frame.new_zeros(()))


class StackedModel(BlurModel):
    """The frames' ``models``, whose pixels have the ``precisions`` 1 / σ², as one.

    Where a solver asks how wide the blur and how strong the noise is, the stack answers as one
    frame would that told as much of fine detail. Each frame counts by its precision times the
    share Σk² of white detail that its PSF passes.
    """

    def __init__(
        self, models: Sequence[ForwardModel], parts: Sequence[Moved], precisions: np.ndarray
    ) -> None:
        first, self.count = models[0], len(models)
        like = torch.cat([first.like] * self.count, 1)
        super().__init__(Stacked(parts, first.physics.boundary), like)
        self.flat, self.gain = self.flat * self.gain, 1.0  # Each part is at unit gain already.
        areas = np.array([model.spot_area for model in models])
        #: Each frame's share of what is known of fine detail.
        self.shares = precisions / areas / (precisions / areas).sum()
        self.spot_area = 1 / float(self.shares @ (1 / areas))
        self.white_power = like.new_full((1,) * like.ndim, 1 / self.spot_area)
        best = models[self.shares.argmax()]
        self.reach, self.core_width = best.reach, best.core_width
        #: The noise of that one frame, and the weight of each frame's pixels beside it.
        self.sigma = float(self.spot_area * (precisions / areas).sum()) ** -0.5
        self.weights = precisions * self.sigma**2

    def to_scene(self, image: Tensor) -> Tensor:
        """A map of one frame's channels, or the mean of those of all."""
        channels = self.ones.shape[1]
        return super().to_scene(image[0].unflatten(0, (-1, channels)).mean(0, keepdim=True))

    def own(self, index: int, x: Tensor) -> Tensor:
        """The unknown as the model of one frame has it."""
        moved = self.physics.parts[index]
        x = x if self.open else self.physics.margin.extend(x, "constant")
        scene = moved.source(centred(x, moved.margin.scene))
        return scene if moved.part.boundary == "open" else moved.part.margin.crop(scene)

    @property
    def power(self) -> None:  # type: ignore[override]
        """A Aᵀ ties the frames to each other, so no one filter models it."""
        return None

    def preconditioner(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        """Each frame's own, which leaves it to the iteration to share the light among them."""
        pairs = zip(self.powers, damping.expand_as(self.like).chunk(self.count, 1), strict=True)
        inverses = [power.inverse(own, spectrum) for power, own in pairs]
        return lambda residual: torch.cat(
            list(map(call, inverses, residual.chunk(self.count, 1))), 1
        )

    def noise_gain(self, rho: float) -> float:
        """For the filter of all frames together, whose |H|² is the weighted sum of theirs."""
        pairs = zip(self.weights, self.powers, strict=True)
        pooled = sum(w * power.power for w, power in pairs if isinstance(power, VolumePower))
        return float(torch.as_tensor(pooled / (pooled + rho) ** 2).mean().sqrt())

    @cached_property
    def powers(self) -> list[Power]:
        return [part.local_power(self.like) for part in self.physics.parts]

    def _scene_shape(self) -> tuple[int, ...]:
        return 1, self.like.shape[1] // self.count, *self.physics.sharp_shape


def window(image: Tensor, corner: Sequence[int] | np.ndarray, shape: Sequence[int]) -> Tensor:
    """The box of ``shape`` that begins at ``corner`` on the last axes, with 0 beyond the image."""
    after = np.add(corner, shape) - image.shape[-len(shape) :]
    widths = np.transpose([np.negative(corner), after])[::-1].ravel().tolist()
    return F.pad(image, widths) if any(widths) else image


def centred(image: Tensor, shape: Sequence[int]) -> Tensor:
    """Cropped or padded to ``shape``, as a PSF is, whose centre is index ``size // 2``."""
    return window(image, np.array(image.shape[-len(shape) :]) // 2 - np.array(shape) // 2, shape)


def _lagrange(position: float) -> list[float]:
    """The weights of the pixels around 0 in the value at ``position``."""
    nodes = np.arange(-_REACH, _REACH + 1) if position else np.zeros(1)
    others = (nodes[nodes != node] for node in nodes)
    return [float(np.prod((position - o) / (n - o))) for n, o in zip(nodes, others, strict=True)]


def _filtered(image: Tensor, kernels: Sequence[Sequence[float]]) -> Tensor:
    """The valid part of the correlation with one kernel along each of the last axes."""
    for axis, (first, *rest) in enumerate(kernels, -len(kernels)):
        if rest:
            length = image.shape[axis] - len(rest)
            source, image = image, first * image.narrow(axis, 0, length)
            for start, tap in enumerate(rest, 1):
                image.add_(source.narrow(axis, start, length), alpha=tap)
    return image
