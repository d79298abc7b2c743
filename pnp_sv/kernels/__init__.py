"""Fused loops for the CPU, compiled for its own vector instructions when they are first used."""
