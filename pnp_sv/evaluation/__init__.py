"""Metrics, reference problems, the harness and its reports."""

from pnp_sv.evaluation.metrics import psnr, ssim
from pnp_sv.evaluation.problems import problem

__all__ = ["problem", "psnr", "ssim"]
