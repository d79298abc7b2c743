"""The forward model of any operator, which finds out what it can by applying the operator."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.gradients import as_scalar, call_checkpointed
from pnp_sv.base.inpainting import inpaint
from pnp_sv.physics.boundary import trailing_index
from pnp_sv.physics.linear import AnyOperator, Linear
from pnp_sv.physics.preconditioner import SquaredMTF, VolumeSquaredMTF
from pnp_sv.physics.resampling import voxel_aspect
from pnp_sv.physics.sampling import Sampling

# All the numbers below are heuristics.
# An operator preserves positivity if its flat field dips below zero by at most this share of its
# peak, and the image of a small patch has at most this much negative light for its positive light.
_MAX_FLAT_FIELD_DIP = 0.1
_MAX_NEGATIVE_LIGHT = 0.4
# The gain is the median over the pixels that get more than this share of the flat field's peak.
# It takes about so many of them, at an odd stride.
_LIT_SHARE, _GAIN_SAMPLES = 0.1, 2**16
# A pixel of the scene is seen if it sends the sensor this share of what the best-seen one does.
_SEEN_SHARE = 1e-3
# At unit gain, a response below this is a rounding error.
_NEGLIGIBLE = 1e-5
# A camera spreads a small patch over at most this share of the lines, or else over this many.
_MAX_SHARE_OF_LINES = 0.8
_FEW_LINES = 8
# Scattered points take this share of the pixels.
_POINT_SHARE = 0.023
# Power iteration approaches an eigenvalue from below, so its estimate is raised by this factor.
_POWER_ITERATIONS = 15
_EIGENVALUE_MARGIN = 1.08


class ForwardModel:
    """An operator at unit gain, about which nothing is known but ``A`` and ``A_adjoint``.

    Tensors are ``(1, C, *space)``, and arrays ``(C, *space)`` in float64. The scene is the unknown
    x, and the sensor is where y lies.

    Args:
        like: A measurement of the working dtype and device. Its values do not matter.
    """

    #: The operator's stated error, as `BlurOperator` defines it.
    error = 0.0
    #: The error that is assumed in any case, as `BlurOperator.least_error` defines it.
    least_error = 0.0
    #: Whether the frame repeats.
    circular = False
    #: About how far the operator carries light, in pixels. This default is a guess.
    reach = 8
    #: In a volume, a voxel's depth over its width.
    aspect = voxel_aspect(None)

    def __init__(self, physics: AnyOperator, like: Tensor) -> None:
        self.physics = physics
        self.like = like
        #: Which colours the sensor records at each pixel.
        self.sampling = Sampling(like.shape[1:])
        #: Counts of the work done so far, for the record. They have no effect on any result.
        self.work_counts: Counter[str] = Counter()
        try:
            #: A scene of ones, as a view that takes no memory.
            self.unit_scene = like.new_ones(()).expand(self._scene_shape())
            response = self._forward(self.unit_scene.clone())
        except RuntimeError as error:
            message = f"got y of shape {tuple(like.shape)}, which the operator refuses: {error}"
            raise ValueError(message) from error
        if response.shape != like.shape or response.is_complex():
            raise ValueError(
                f"got y of shape {tuple(like.shape)}, but the operator gives {response.dtype} "
                f"measurements of shape {tuple(response.shape)}"
            )
        #: Whether the operator's tensors want gradients, and autograd was on when this was built.
        self.needs_gradient = response.requires_grad
        #: Whether A only moves light about, as blurs, masks and binning do.
        self.preserves_positivity = _is_mostly_positive(response) and self._keeps_points_positive()
        #: The factor that is divided out of the operator: its typical response to a scene of ones,
        #: or its norm if it does not preserve positivity.
        self.gain = self._gain(response)
        if not 0 < self.gain < np.inf:
            raise ValueError(f"the operator has a gain of {self.gain}; it must pass some light")
        #: A·1, which shows any vignetting.
        self.flat_field = response / self.gain

    # Applying the operator.

    def A(self, x: Tensor) -> Tensor:
        """The measurement of a scene, at unit gain."""
        self.work_counts["applications"] += 1
        return self._over_gain(self._checkpointed(self._forward, x))

    def A_adjoint(self, y: Tensor) -> Tensor:
        """The exact transpose of `A`."""
        self.work_counts["applications"] += 1
        return self._checkpointed(self._adjoint, self._over_gain(y))

    def approximated(self, error: float) -> Self:
        """The model with a faster A, if there is one within this rms ``error`` of the range."""
        return self

    def preconditioner(self, damping: Tensor, spectrum: Linear | None = None) -> Linear | None:
        """An approximate inverse of A C Aᵀ + ``damping``, as `SquaredMTF.inverse` describes it.

        There is none unless A is locally a convolution.
        """
        return None if self.squared_mtf is None else self.squared_mtf.inverse(damping, spectrum)

    # Moving between the scene, the frame and the sensor, and between tensors and arrays.

    def crop(self, x: Tensor) -> Tensor:
        """The part of the scene that the user asked for, without any margin."""
        return x

    def frame_box(self, halo: Sequence[int]) -> tuple[slice, ...]:
        """The slices that `crop` takes, widened by up to ``halo`` pixels along each axis.

        The tuple is empty if the scene has no margin.
        """
        return ()

    def to_scene(self, image: Tensor) -> Tensor:
        """Carry a map over the sensor to the scene, without sharpening it."""
        if not self.preserves_positivity:
            return self.A_adjoint(image)
        sensitivity = self.A_adjoint(self.flat_field)
        seen = sensitivity > _SEEN_SHARE * sensitivity.max()
        mean = self.A_adjoint(image * self.flat_field) / sensitivity.where(seen, torch.inf)
        return inpaint(mean[0], self.to_array(seen) > 0)[None]

    def to_tensor(self, array: np.ndarray | Tensor) -> Tensor:
        """Copy ``(C, *space)`` values to a batch of one, of the working dtype and device."""
        if isinstance(array, Tensor):
            return array[None].to(self.like, copy=True)
        return torch.tensor(np.ascontiguousarray(array)[None], dtype=self.like.dtype).to(self.like)

    @staticmethod
    def to_array(tensor: Tensor) -> np.ndarray:
        """The first image of a batch as a float64 array, without gradients."""
        return tensor[0].detach().cpu().double().numpy()

    # Properties of the PSFs.

    @cached_property
    def psfs(self) -> np.ndarray:
        """A ``(*grid, C, *taps)`` sample of the PSFs, from corner to corner, at unit gain.

        An unknown operator has one: the response to a point in the middle, around its peak.
        """
        axes = self._spatial_axes
        point = torch.zeros_like(self.unit_scene)
        point[trailing_index(n // 2 for n in point.shape[2:])] = 1
        image = self.to_array(self.A(point))
        if not (self.preserves_positivity and image.max() > 0):
            return np.ones((1,) * axes + (len(image),) + (1,) * axes)
        peak = np.unravel_index(image.sum(0).argmax(), image.shape[1:])
        padded = np.pad(image, [(0, 0)] + [(self.reach, self.reach)] * axes)
        psf = padded[trailing_index(slice(p, p + 2 * self.reach + 1) for p in peak)]
        return psf[(None,) * axes]

    @cached_property
    def psf_area(self) -> float:
        """The noise-equivalent area (Σk)² / Σk² of the median PSF k, in pixels and at least 1."""
        psfs = self._psf_tensor().flatten(-self._spatial_axes)
        areas = psfs.sum(-1) ** 2 / psfs.square().sum(-1).clamp_min(1e-30)
        return max(as_scalar(areas.quantile(0.5)), 1.0)

    @property
    def psf_radius(self) -> float:
        """The radius of a disc of the `psf_area`, or roughly of a ball. For a Gaussian it is 2σ."""
        return self.psf_area ** (1 / self._spatial_axes) / np.pi**0.5

    @cached_property
    def psf_energy(self) -> Tensor:
        """Σk² of the `psfs` as ``(1, 1, *grid)``: the factor on a white scene's variance."""
        psfs = self._psf_tensor().flatten(-self._spatial_axes)
        return psfs.square().sum(-1).mean(-1)[None, None]

    @cached_property
    def core_width(self) -> float:
        """The σ of the median PSF's core, to a tenth of a pixel, from π σ² = Σk² / max k².

        Squaring leaves out a faint halo, which `psf_radius` counts.
        """
        taps = math.prod(self.psfs.shape[-self._spatial_axes :])
        squares = np.square(self.psfs.reshape(-1, taps))
        areas = squares.sum(1) / squares.max(1).clip(1e-30)
        return round(float(np.median(areas) / np.pi) ** 0.5, 1)

    @property
    def squared_mtf(self) -> SquaredMTF | None:
        """|H|² over the field at unit gain, or None unless A is locally a convolution."""
        return None

    def noise_gain(self, rho: float) -> float:
        """The rms of unit white noise after the filter H̄ / (|H|² + ρ). It is 0 for an image."""
        if not isinstance(self.squared_mtf, VolumeSquaredMTF):
            return 0.0
        power = self.squared_mtf.diagonal
        return as_scalar((power / (power + rho) ** 2).mean().sqrt())

    def undershoot(self) -> float:
        """How far the image of scattered points dips below zero, as a share of its peak."""
        points, size = torch.zeros_like(self.unit_scene), self.unit_scene.numel()
        places = np.random.default_rng(0).integers(size, size=math.ceil(_POINT_SHARE * size))
        points.view(-1)[torch.from_numpy(places)] = 1
        image = self.A(points)
        return max(-as_scalar(image.min() / image.max().clamp_min(1e-30)) - _NEGLIGIBLE, 0)

    # Properties of the whole operator.

    def squared_norm(self, weights: Tensor | float = 1.0) -> float:
        """An estimate from above of ‖√weights · A‖²."""
        return self._largest_eigenvalue(weights) / self.gain**2

    @cached_property
    def unobserved(self) -> np.ndarray:
        """The mask of the sensor's pixels that no scene lights, such as an inpainting's holes."""
        response = self.flat_field.abs() + self.A(self._white_noise()).abs()
        return self.to_array(response) < _NEGLIGIBLE

    @cached_property
    def is_camera(self) -> bool:
        """Whether y is a picture of the scene: A only moves light, and not across the frame."""
        if not self.preserves_positivity:
            return False
        image = self.to_array(self.A(self._small_patch())).clip(0).sum(0)
        for axis, lines in enumerate(image.shape):
            profile = np.moveaxis(image, axis, 0).reshape(lines, -1).sum(1)
            # In effect (Σp)² / Σp² lines are lit. In a sinogram, that is the line of every angle.
            most_lines = max(_MAX_SHARE_OF_LINES * lines, _FEW_LINES)
            if not profile.sum() ** 2 <= most_lines * (profile**2).sum():
                return False
        return True

    # What a subclass that knows its operator overrides.

    def _scene_shape(self) -> tuple[int, ...]:
        return self._adjoint(self.like).shape

    def _forward(self, x: Tensor) -> Tensor:
        """Apply the operator with its gain still in it."""
        return self.physics.A(x)

    def _adjoint(self, y: Tensor) -> Tensor:
        return self.physics.A_adjoint(y)

    def _over_gain(self, image: Tensor) -> Tensor:
        """Divide by the gain. The copy also shields an image from an operator that returns it."""
        return image / self.gain

    def _gain(self, unit_response: Tensor) -> float:
        if not self.preserves_positivity:
            return self._largest_eigenvalue(1.0) ** 0.5
        lit = unit_response.masked_select(unit_response > _LIT_SHARE * unit_response.max())
        return as_scalar(lit[:: len(lit) // _GAIN_SAMPLES | 1].median())

    def _keeps_points_positive(self) -> bool:
        """Tell a blur from a Fourier or Hadamard transform, whose flat field is positive too."""
        image = self._forward(self._small_patch()).detach()
        return bool(image.clamp_max(0).sum() >= -_MAX_NEGATIVE_LIGHT * image.clamp_min(0).sum())

    def _psf_tensor(self) -> Tensor:
        """The `psfs` as a tensor, through which gradients can reach the operator."""
        return torch.from_numpy(self.psfs)

    # Helpers.

    @property
    def _spatial_axes(self) -> int:
        return self.like.ndim - 2

    def _checkpointed(self, apply: Linear, image: Tensor) -> Tensor:
        """Apply a function without keeping the spectra of all its tiles for the backward pass."""
        return call_checkpointed(apply, image) if self.needs_gradient else apply(image)

    def _largest_eigenvalue(self, weights: Tensor | float) -> float:
        """Estimate the largest eigenvalue of Aᵀ ``weights`` A, with the gain still in A."""
        x = self.unit_scene + self._white_noise()
        for _ in range(_POWER_ITERATIONS):
            image = self._checkpointed(self._forward, x / x.norm().clamp_min(1e-30))
            x = self._checkpointed(self._adjoint, weights * image)
            self.work_counts["applications"] += 2
        return _EIGENVALUE_MARGIN * as_scalar(x.norm())

    def _small_patch(self) -> Tensor:
        """A scene that is dark but for two pixels along each axis, a little off its centre."""
        scene = torch.zeros_like(self.unit_scene)
        scene[trailing_index(slice(3 * n // 8, 3 * n // 8 + 2) for n in scene.shape[2:])] = 1
        return scene

    def _white_noise(self) -> Tensor:
        """A scene of standard normal noise, which is the same at every call."""
        return self.to_tensor(np.random.default_rng(0).standard_normal(self.unit_scene.shape[1:]))


def _is_mostly_positive(flat_field: Tensor) -> bool:
    peak = flat_field.max()
    return bool(peak > 0 and flat_field.min() >= -_MAX_FLAT_FIELD_DIP * peak)
