"""Specimens and skies to learn from, which are often soft, unevenly labelled and hazy.

Each is the sum of up to three layers from a bank, under a random zoom and rotation. Lengths are in
the lateral pixels of the result. The proportions and the ranges are heuristics.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy import ndimage
from torch import Tensor

from pnp_sv.training import scenes, structures, volumes
from pnp_sv.training.draws import Draws, choose, log_uniform
from pnp_sv.training.identity import training_digest
from pnp_sv.training.periodic import PeriodicGrid
from pnp_sv.training.volumes import ASPECTS

Layer = Callable[[Generator], np.ndarray]

_IMAGE_SIDE, _VOLUME_SHAPE = 320, (48, 88, 88)
_LAYERS = 3
# The bank has so many layers for each synthetic scene that is asked for.
_LAYERS_PER_SCENE = 10
# Of every so many layers, the first is held out for validation, and never comes from a file.
_HOLD_OUT_EVERY = 12


class Specimens:
    """A bank of generated layers, and of crops of the ``(Z, H, W)`` ``stacks`` of real specimens.

    ``axes`` is 2 for images, and 3 for volumes.
    """

    def __init__(self, stacks: Mapping[str, np.ndarray], scenes: int, axes: int = 2) -> None:
        for name, stack in stacks.items():
            if not np.isfinite(stack).all():
                raise ValueError(f"{name} has values that are not finite, so it cannot be learned")
        self.axes = axes
        self._inputs_digest = training_digest(list(stacks.values()), scenes, axes)
        self._stacks = [stack.astype(np.float32) for stack in stacks.values()]
        # An image's bank has one group of layers, and a volume's has one for each aspect.
        self._groups = len(ASPECTS) if axes == 3 else 1
        group_size = max(_LAYERS_PER_SCENE * scenes // self._groups, 2)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            layers = list(threads.map(self._layer, range(self._groups * group_size)))
        self._bank = torch.from_numpy(np.stack(layers))

    def __identity__(self) -> str:
        """Only the inputs count, since the generated layers' last bits depend on the machine."""
        return self._inputs_digest

    def move_to(self, device: torch.device) -> None:
        self._bank = self._bank.to(device)

    def draw(
        self,
        rng: Generator,
        count: int,
        shape: Sequence[int],
        *,
        channels: int = 1,
        aspect: float = ASPECTS[0],
        held_out: bool = False,
    ) -> Tensor:
        """``(count, channels, *shape)`` specimens, whose brightest parts are near 1."""
        device = self._bank.device
        draws, grid = Draws(rng, count, self.axes, device), PeriodicGrid(shape, device)
        each = draws.for_each(_LAYERS)
        members = np.arange(len(self._bank) // self._groups)
        members = members[(members % _HOLD_OUT_EVERY == 0) == held_out]
        indices = rng.choice(members, count * _LAYERS) * self._groups + ASPECTS.index(aspect)
        layers = self._resampled(rng, indices, shape).view(count, _LAYERS, *shape)

        # A label's density varies on a fine scale, and a structure may fill only a part of a cell.
        speckle = grid.random_field(draws, draws.log_uniform(0.7, 5), aspect)
        layers = layers * torch.exp(each.chance(0.5) * each.uniform(0, 0.6) * speckle)
        region = grid.random_field(draws, draws.uniform(0.04, 0.15) * shape[-1], aspect)
        envelope = torch.sigmoid(each.log_uniform(1, 12) * (region + each.normal(0.6)))
        layers = torch.where(each.chance(0.3), layers * envelope, layers)

        presence = torch.tensor([1, 0.55, 0.25]).to(device).view(-1, *(1,) * self.axes)
        gains = each.chance(presence) * each.log_uniform(0.04, 1) ** (presence < 1)
        tints = [gains * each.uniform() ** (2 * (channels > 1)) for _ in range(channels)]
        scene = torch.stack([(tint * layers).sum(1) for tint in tints], 1)

        # Some parts of a thick specimen are a little out of focus, and others give only a haze.
        softest = 1.2 if self.axes == 3 else 2.5
        scene = grid.smooth(scene, draws.chance(0.5) * draws.uniform(0, softest), aspect)
        if self.axes == 2:
            defocused = draws.chance(0.3) * torch.sigmoid(2 * region.flip(-1))
            scene = scene.lerp(grid.smooth(scene, draws.log_uniform(1.5, 8)), defocused)
        haze = grid.smooth(scene + draws.uniform() ** 4 * layers[:, -1:], draws.log_uniform(4, 40))
        haze_chance = 0.25 if self.axes == 3 else 0.6
        return (scene + draws.chance(haze_chance) * draws.log_uniform(0.05, 3) * haze).clamp_min(0)

    def _resampled(self, rng: Generator, indices: np.ndarray, shape: Sequence[int]) -> Tensor:
        """Cut a patch from each of these layers, which are mirrored beyond their ends."""
        count, axes, sides = len(indices), self.axes, np.array(self._bank.shape[1:])
        if axes == 2:
            angle = rng.uniform(0, 2 * np.pi, count)
            step = np.exp(rng.triangular(np.log(0.3), np.log(0.9), np.log(1.7), count))
            centre = rng.uniform(0.3, 0.7, (count, axes)) * sides
        else:  # Interpolation softens a volume, so most are cut along their own voxels.
            resized = rng.random(count) < 0.35
            angle = (
                np.pi / 2 * np.where(resized, rng.uniform(0, 4, count), rng.integers(4, size=count))
            )
            step = np.where(resized, rng.uniform(0.5, 1.2, count), 1)
            centre = (rng.uniform(0.35, 0.65, (count, axes)) * sides).round()
        matrix = np.tile(np.eye(axes), (count, 1, 1))
        cosine, sine = np.cos(angle), np.sin(angle)
        matrix[:, -2:, -2:] = np.array([[cosine, -sine], [sine, cosine]]).transpose(2, 0, 1)
        matrix *= step[:, None, None] * rng.choice([-1, 1], (count, 1, axes))

        # torch's coordinates run from −1 to 1 over each axis, and list the last axis first.
        matrix *= np.array(shape) / sides[:, None]
        affine = np.dstack([matrix[:, ::-1, ::-1], (2 * centre / sides - 1)[:, ::-1]])
        device = self._bank.device
        coordinates = F.affine_grid(
            torch.tensor(affine).float().to(device), [count, 1, *shape], align_corners=False
        )
        layers = self._bank[torch.from_numpy(indices).to(device), None].float()
        return F.grid_sample(layers, coordinates, padding_mode="reflection", align_corners=False)

    def _layer(self, index: int) -> np.ndarray:
        """One layer of the bank, in half precision to save memory."""
        rng = np.random.default_rng([4, index])
        member, group = divmod(index, self._groups)
        stacks = self._stacks if member % _HOLD_OUT_EVERY else []
        kinds = _volume_layers(ASPECTS[group], stacks) if self.axes == 3 else _image_layers(stacks)
        total = sum(kinds.values())
        layer = choose(rng, {kind: weight / total for kind, weight in kinds.items()})(rng)
        layer = (layer - np.quantile(layer, 0.01)).clip(0)
        bright = max(np.quantile(layer, 0.999), 0.2 * layer.max())
        return (layer / (bright + 1e-30)).astype(np.float16)


def _image_layers(stacks: Sequence[np.ndarray]) -> dict[Layer, float]:
    """The kinds of layer in an image, with their relative frequencies."""

    def gray(scene: scenes.SceneGenerator, rng: Generator) -> np.ndarray:
        return scene(rng, _IMAGE_SIDE)[rng.integers(3)]

    def section(volume: volumes.VolumeGenerator, rng: Generator) -> np.ndarray:
        return volume(rng, (2, _IMAGE_SIDE, _IMAGE_SIDE), 8.0)[0]

    drawn = {structures.fibres: 17, structures.clusters: 12, structures.neurites: 11}
    drawn[structures.galaxies] = 7
    coloured = {scenes.cells: 4, scenes.stars: 3, scenes.nebulae: 2, scenes.beads: 2}
    sectioned = {volumes.blobs: 7, volumes.shells: 5, volumes.clouds: 2}
    return {
        **{partial(layer, size=_IMAGE_SIDE): weight for layer, weight in drawn.items()},
        **{partial(gray, layer): weight for layer, weight in coloured.items()},
        **{partial(section, layer): weight for layer, weight in sectioned.items()},
        partial(_measured_plane, stacks): 28 if stacks else 0,
    }


def _volume_layers(aspect: float, stacks: Sequence[np.ndarray]) -> dict[Layer, float]:
    """The kinds of layer in a volume, with their relative frequencies."""

    def generated(volume: volumes.VolumeGenerator, rng: Generator) -> np.ndarray:
        return volume(rng, _VOLUME_SHAPE, aspect)

    def warped(rng: Generator) -> np.ndarray:
        return volumes.warped_picture(rng, _VOLUME_SHAPE, aspect, _measured_plane(stacks, rng))

    deep_stacks = [stack for stack in stacks if len(stack) > 1]
    kinds = zip(volumes.SYNTHETIC_VOLUMES, (26, 20, 23, 17, 3), strict=True)
    return {
        **{partial(generated, kind): weight for kind, weight in kinds},
        warped: 7 if stacks else 0,
        partial(_measured_volume, deep_stacks): 4 if deep_stacks else 0,
    }


def _measured_plane(stacks: Sequence[np.ndarray], rng: Generator) -> np.ndarray:
    """A detailed part of a real plane. It is smoothed and often reduced, to lessen its noise."""
    stack = stacks[int(rng.integers(len(stacks)))]
    planes = stack[rng.integers(len(stack), size=3)]
    plane = max(planes, key=np.std)
    step = log_uniform(rng, 1, min(max(min(plane.shape) / _IMAGE_SIDE, 1), 3))
    return _crop(rng, ndimage.gaussian_filter(plane, 0.6 * step), (_IMAGE_SIDE,) * 2, step)


def _measured_volume(stacks: Sequence[np.ndarray], rng: Generator) -> np.ndarray:
    stack = ndimage.gaussian_filter(stacks[int(rng.integers(len(stacks)))], 0.7)
    return _crop(rng, stack, _VOLUME_SHAPE, rng.uniform(1, 2))


def _crop(rng: Generator, image: np.ndarray, shape: Sequence[int], step: float) -> np.ndarray:
    """The more varied of two random crops, sampled at this ``step`` and mirrored where need be."""
    room = np.array(image.shape) - step * np.array(shape)
    crops = [
        ndimage.affine_transform(
            image, [step] * image.ndim, rng.random(image.ndim) * room, shape, order=1, mode="mirror"
        )
        for _ in range(2)
    ]
    return max(crops, key=np.std)
