"""Fused loops for the CPU, compiled for its vector instructions when they are first used.

`language` records a kernel as LLVM instructions, and `compiler` compiles, caches, checks and runs
it. The blur's kernels are in `overlap_add`, built on `fourier`. Those of the networks are in
`winograd`, built on `products`, and `convolution` calls them from torch. `smoothing` has the
Gaussian filter.
"""
