"""Blind estimation of a field of PSFs: the blur from the image alone.

`estimate` takes one of three routes: `from_points` where the image has stars or beads,
`from_texture` where it has none, and `refinement` where the user gives an operator to start from.
The last two find the maximum a posteriori parameters of a model of the PSFs:

    the data         `samples`, made of `crops` and their `periodograms`; `raw_frames`
    the models       `psf_model`; `lens_model` with `fast_psfs`; `corrections` with `nearest_lens`
    the likelihoods  `spectral_likelihood` with `spectrum_prior` and `transfer`;
                     `patch_likelihood` with `scorer`
    the inference    `map_fit`, `lens_search`, `coma_sign` and `uncertainty`

A constant that states no source is a heuristic. Those of the fit were chosen on photographs that
the scorer was not trained on, which `docs/blind.md` lists.
"""

from pnp_sv.calibration.blind.estimate import estimate_blur as estimate_blur
