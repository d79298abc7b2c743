"""Random measurements with their true scenes, and solvers that users might run on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy import ndimage

from pnp_sv.base.filters import smooth
from pnp_sv.optics import Microscope
from pnp_sv.physics import Mosaic, ShiftVaryingBlur
from pnp_sv.sensor import PoissonGaussian, simulate
from pnp_sv.solvers import DPIR, FISTA, RED, HQSplitting, RichardsonLucy, Solver, Wiener
from pnp_sv.training.images import Patches, stretched
from pnp_sv.training.scenes import DARK_SCENES
from pnp_sv.training.stacks import Stacks
from pnp_sv.training.unrolled import random_psf
from pnp_sv.training.volumes import KINDS, log_uniform

_FRAME, _TAPS = 104, 33
_STACK, _STACK_TAPS = (16, 48, 48), (15, 25, 25)
_SOLVERS = {
    DPIR: 0.72,
    HQSplitting: 0.05,
    RED: 0.02,
    FISTA: 0.06,
    RichardsonLucy: 0.09,
    Wiener: 0.06,
}


class Case(NamedTuple):
    """``truth`` is the ``(C, *space)`` scene, as sharp as its pixels."""

    solver: Solver
    y: Any
    truth: np.ndarray


class Measurements:
    """Of the ``(1 or 3, H, W)`` ``images``, and of so many synthetic ``scenes`` of each kind."""

    def __init__(self, images: Mapping[str, np.ndarray], scenes: int) -> None:
        self.patches = Patches(images, channels=3, size=_FRAME + _TAPS - 1, scenes=scenes)
        #: Most scientific images are gray, so those have a share of their own.
        self.grays = [stretched(k, v, self.patches.size) for k, v in images.items() if len(v) == 1]
        self.stacks = Stacks(images, scenes // 4 + 1)

    def image(self, rng: Generator) -> Case:
        scene = self._scene(rng)
        if len(scene) == 3 and rng.random() < 0.85:
            scene = scene[rng.integers(3)][None]
        scene = scene / (scene.max() or 1) + log_uniform(rng, 1e-3, 3) * (rng.random() < 0.3)
        fields = [_field(rng) for _ in range(1 + (rng.random() < 0.04))]
        return _case(
            rng,
            scene,
            [ShiftVaryingBlur(f, (_FRAME,) * 2, normalize=False, pedestal=0) for f in fields],
        )

    def volume(self, rng: Generator) -> Case:
        patch, aspect = self.stacks.draw(rng, tuple(np.add(_STACK, _STACK_TAPS) - 1), 1)
        na = rng.uniform(0.7, 1.35)
        pixel = 0.52 / (4 * na) * rng.uniform(0.6, 1.5)
        pinhole = rng.uniform(0.7, 2) if rng.random() < 0.4 else None
        voxel = aspect * pixel, pixel, pixel
        scope = Microscope(na=na, wavelength=0.52, voxel_size=voxel, sample=1.4, pinhole=pinhole)
        physics = ShiftVaryingBlur.from_lens(scope, _STACK, psf_size=_STACK_TAPS)
        return _case(rng, patch[0].numpy() + log_uniform(rng, 1e-4, 0.1), [physics])

    def _scene(self, rng: Generator) -> np.ndarray:
        size, kind = self.patches.size, rng.random()
        if kind < 0.14 and self.grays:
            image = self.grays[rng.integers(len(self.grays))]
            top, left = rng.integers(np.subtract(image.shape[1:], size) + 1)
            crop = image[:, top : top + size, left : left + size]
            return np.rot90(crop, int(rng.integers(4)), (1, 2))
        if kind < 0.62:
            return _grainy(rng, self.patches.draw(rng, 1)[0].numpy())
        if kind < 0.76:
            return DARK_SCENES[rng.integers(len(DARK_SCENES))](rng, size)
        if kind < 0.86:
            section = KINDS[int(rng.integers(len(KINDS)))](rng, (4, size, size), 3.0)
            return section.mean(0, keepdims=True) if rng.random() < 0.3 else section[:1]
        return _sky(rng, size)


def _grainy(rng: Generator, picture: np.ndarray) -> np.ndarray:
    """Many real scenes have a fine texture, which reduced and compressed pictures lack."""
    grain = smooth(rng.standard_normal((1, *picture.shape[1:])), rng.uniform(0, 0.8))
    depth = log_uniform(rng, 0.002, 0.02) * (rng.random() < 0.5)
    return (picture + depth * grain / grain.std()).clip(0)


def _sky(rng: Generator, size: int) -> np.ndarray:
    """Stars on an even sky, each in one pixel or shared between four."""
    count, light = int(log_uniform(rng, 8, 300)), np.zeros((1, size, size))
    flux = 10 ** (-rng.uniform(0.3, 3) * rng.random(count) ** rng.uniform(0.5, 1))
    places, shares = rng.uniform(0, size, (2, count)), rng.choice([1, 1, 16])
    for jitter in rng.uniform(-0.5, 0.5, (shares, 2, count)):
        np.add.at(light[0], tuple((places + jitter).astype(int) % size), flux / shares)
    light = smooth(light, rng.uniform(0.3, 0.8) * (rng.random() < 0.2))
    return light + log_uniform(rng, 1e-4, 0.1) * np.linspace(1, rng.uniform(1, 1.5), size)


def _field(rng: Generator) -> np.ndarray:
    """2×2 PSFs that each lie between two random ones, and may lose light towards a corner."""
    if rng.random() < 0.3:
        point = np.pad([[1.0]], _TAPS // 2)
        widths = log_uniform(rng, 0.6, 2.6) * rng.uniform(0.85, 1.2, (2, 2))
        pair = np.array([ndimage.gaussian_filter(point, own) for own in widths])
    else:
        pair = np.array([random_psf(rng)[4:-4, 4:-4] for _ in range(2)])
    pair *= np.outer(*[np.hanning(_TAPS + 2)[1:-1].clip(0, 0.2)] * 2)
    shares = rng.random((2, 2, 1, 1)) * rng.choice([0, 0.3, 1])
    psfs = (1 - shares) * pair[0] + shares * pair[1]
    passed = 1 - rng.uniform(0, 0.5, (2, 2, 1, 1)) * (rng.random() < 0.1)
    return passed * psfs / psfs.sum((2, 3), keepdims=True)


def _case(rng: Generator, scene: np.ndarray, blurs: list[ShiftVaryingBlur]) -> Case:
    scene, flat = scene.astype(np.float32)[None], scene.ndim == 3
    light = blurs[0].observe(torch.from_numpy(scene))
    if rng.random() < (0.5 if flat else 0.1):
        level = log_uniform(rng, 1e-4 if rng.random() < 0.1 else 1.5e-3, 0.07)
        noise = PoissonGaussian(0, level * float(light.max() - light.min() + 0.02))
    else:
        gain = float(light.max() + 0.01) / log_uniform(rng, 20, 30_000 if flat else 5000)
        noise = PoissonGaussian(gain, gain * rng.uniform(0, 3), gain * rng.choice([0, 0, 100]))
    pairs = [simulate(blur, torch.from_numpy(scene), noise, rng) for blur in blurs]
    truth, ys = pairs[0][0][0].numpy() + noise.offset, [y.numpy() for _, y in pairs]

    physics: list[Any] = list(blurs)
    if flat and rng.random() < 0.2:  # The PSFs are a little too wide or too narrow.
        psfs = blurs[0].psfs.numpy()
        wrong = psfs + rng.normal(0, 0.15) * (
            ndimage.gaussian_filter(psfs, 1, axes=(-2, -1)) - psfs
        )
        physics[0] = blurs[0].rebuild(blurs[0].arguments() | {"psfs": wrong})
    if rng.random() < 0.05:
        ys[0] = ys[0].clip(max=np.quantile(ys[0], rng.uniform(0.95, 0.999)))
    if rng.random() < 0.08:
        holes = rng.random(ys[0].shape[2:]) < log_uniform(rng, 1e-3, 0.01)
        ys[0][..., ndimage.maximum_filter(holes, rng.integers(1, 7 if flat else 3))] = np.nan
    if len(ys) == 1 and len(truth) == 3 and rng.random() < 0.25:
        physics[0] = Mosaic(physics[0], "RGGB")
        sites = np.tile(physics[0].tile, (_FRAME // 2,) * 2)
        ys[0] = np.where(sites, ys[0], 0).sum(1, keepdims=True)

    settings: dict[str, Any] = {"noise": noise if rng.random() < 0.25 else None}
    if rng.random() < 0.08:
        settings["strength"] = log_uniform(rng, 0.5, 3)
    if rng.random() < 0.2:
        settings["resolution"] = rng.uniform(1.5, 5) * (rng.random() < 0.3)
    if rng.random() < 0.08:
        settings["skip"] = "operator_error"
    kind = list(_SOLVERS)[rng.choice(len(_SOLVERS), p=list(_SOLVERS.values()))]
    several = len(ys) > 1
    return Case(
        kind(physics if several else physics[0], **settings), ys if several else ys[0], truth
    )
