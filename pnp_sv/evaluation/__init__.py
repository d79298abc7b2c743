"""Metrics, reference problems and the harness."""

from pnp_sv.evaluation.metrics import psnr, ssim
from pnp_sv.evaluation.phantoms import phantom
from pnp_sv.evaluation.problems import problem

__all__ = ["phantom", "problem", "psnr", "ssim"]
