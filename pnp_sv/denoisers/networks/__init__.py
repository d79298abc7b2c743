"""Priors that are neural networks."""
