"""Calibration from mosaics, against Gaussian PSFs that are drawn in closed form."""

import numpy as np
import pytest

import pnp_sv as ps
from pnp_sv.calibration import fit_beads
from tests.physics.test_mosaic import X_TRANS, masks

SHAPE, WIDTHS = (131, 129), (0.9, 1.1, 1.5)


def frame(pattern, seed=0):
    """Beads of many colours. Red is magnified by 1%, and two pixels are hot."""
    rng, pixels = np.random.default_rng(seed), np.indices(SHAPE)
    places = np.mgrid[14:120:20, 14:120:20].reshape(2, -1).T + rng.uniform(-3, 3, (36, 2))
    light = np.full((3, *SHAPE), 100.0)
    for plane, width, size in zip(light, WIDTHS, (1.01, 1, 1), strict=True):
        for place in 65 + size * (places - 65):
            radius2 = np.square(pixels - place[:, None, None]).sum(0)
            plane += rng.uniform(3e3, 2e4) * np.exp(-radius2 / 2 / width**2)
    raw = rng.poisson((light * masks(pattern, SHAPE)).sum(0))
    raw[[24, 45], [64, 85]] += 5000
    return raw


@pytest.mark.parametrize(("pattern", "count"), [("GBRG", 1), ("RGGB", 2), (X_TRANS, 1)])
def test_each_colour_gets_its_psf_and_shift_without_the_blur_of_interpolation(pattern, count):
    frames = np.stack([frame(pattern, seed) for seed in range(count)])[:, None]
    calibration = fit_beads(frames, mosaic=pattern, psf_size=15)
    assert type(calibration.physics) is ps.ShiftVaryingBlur
    psfs, red = calibration.physics.psf_at(40, 90).numpy(), 0.01 * (np.array([40, 90]) - 65)
    for psf, width, share in zip(psfs, WIDTHS, (2 / 3, -1 / 3, -1 / 3), strict=True):
        true = np.outer(*np.exp(-((np.arange(-7, 8) - share * red[:, None]) ** 2) / 2 / width**2))
        true /= true.sum()
        assert np.linalg.norm(psf - true) < 0.06 * np.linalg.norm(true)
        assert np.linalg.norm(psf) == pytest.approx(np.linalg.norm(true), rel=0.02)
    sources = [source for channel in calibration.channels for source in channel.sources]
    assert {tuple(s.place) for s in sources if s.verdict == "hot pixel"} >= {(24, 64), (45, 85)}


def test_a_colour_image_or_a_bad_pattern_is_refused():
    with pytest.raises(ValueError, match="give mosaics as"):
        ps.calibrate(np.stack([frame("RGGB")] * 3), mosaic="RGGB")
    with pytest.raises(ValueError, match="square tile"):
        ps.calibrate(frame("RGGB"), mosaic="RGB")
