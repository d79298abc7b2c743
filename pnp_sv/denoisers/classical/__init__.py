"""Priors that need no training."""
