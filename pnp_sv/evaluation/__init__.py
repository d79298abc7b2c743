"""Metrics, reference problems and the harness."""

from pnp_sv.evaluation.metrics import psnr, ssim
from pnp_sv.evaluation.problems import problem

__all__ = ["problem", "psnr", "ssim"]
