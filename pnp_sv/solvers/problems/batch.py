"""Problems of one operator and one size, which splitting solves all at once."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.denoisers.prior import Guide
from pnp_sv.solvers.problems.covariance import NoiseMap
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.problems.mosaic import MosaicProblem
from pnp_sv.solvers.tuning import Tuning


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchProblem(ImageProblem):
    """Each number that one image's problem has is here a tensor, with an entry for each image."""

    def apply_prior(
        self, denoiser: Any, x: Tensor, sigma: float, guide: Guide | None = None
    ) -> Tensor:
        return denoiser(x, sigma) if guide is None else denoiser(x, sigma, guide)

    @cached_property
    def tuning(self) -> Tuning:
        """The σ and the λ of splitting for each image. The rest is the first image's."""
        rows = self._tunings()
        values = [(*row.hqs_sigmas, *row.dpir_sigmas, row.trade_off) for row in rows]
        *sigmas, trade_off = (_for_each(column, self.y) for column in zip(*values, strict=True))
        changes: Any = {"hqs_sigmas": tuple(sigmas[:2]), "dpir_sigmas": tuple(sigmas[2:])}
        return replace(rows[0], trade_off=trade_off, **changes)

    def _tunings(self) -> list[Tuning]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedProblem(BatchProblem):
    """The batch that `joined` makes of its ``members``."""

    members: Sequence[ImageProblem]

    def censored(self, residual: Tensor) -> Tensor:
        pairs = zip(self.members, residual.split(1), strict=True)
        return torch.cat([member.censored(part) for member, part in pairs])

    @cached_property
    def coverage(self) -> Any:
        return _for_each([member.coverage for member in self.members], self.y)

    def _tunings(self) -> list[Tuning]:
        return [member.tuning for member in self.members]


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedMosaicProblem(JoinedProblem, MosaicProblem):
    """A batch of colour mosaics."""


def joined(members: Sequence[ImageProblem]) -> JoinedProblem:
    """Join 2-D problems whose models apply the same operator. The batch counts its own work."""
    first = members[0]
    model = copy.copy(first.model)
    model.work_counts = Counter()

    def numbers(name: str) -> Any:
        return _for_each([getattr(member, name) for member in members], first.y)

    def maps(of: Callable[[ImageProblem], Tensor | None], neutral: Tensor) -> Any:
        parts = [of(member) for member in members]
        if all(part is None for part in parts):
            return None
        return torch.cat([(neutral if p is None else p).expand_as(first.y) for p in parts])

    def correlation(u: Tensor) -> Tensor:
        pairs = zip(members, u.split(1), strict=True)
        return torch.cat([m.correlation(part) if m.correlation else part for m, part in pairs])

    one = first.y.new_ones(())
    noise = maps(lambda member: member.noise_map.on_sensor if member.noise_map else None, one)
    kind = JoinedMosaicProblem if isinstance(first, MosaicProblem) else JoinedProblem
    return kind(
        members=members,
        model=model,
        y=torch.cat([member.y for member in members]),
        start=torch.cat([member.start for member in members]),
        weights=maps(lambda member: member.weights, one),
        clipped=maps(lambda member: member.clipped, one < 0),
        noise_map=None if noise is None else NoiseMap(noise, model),
        correlation=correlation if any(member.correlation for member in members) else None,
        sigma=numbers("sigma"),
        lower_bound=numbers("lower_bound"),
        psf_error=numbers("psf_error"),
        frame_psf_area=numbers("frame_psf_area"),
    )


def _for_each(numbers: Sequence[Any], batch: Tensor) -> Any:
    """A tensor of one number for each image, which broadcasts against the ``batch``."""
    return tensor_like(numbers, batch).view(-1, *(1,) * (batch.ndim - 1))
