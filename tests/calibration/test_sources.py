"""Crowds, clumps, colours and the user's choice of sources, on pictures drawn in closed form."""

import numpy as np
import pytest
from scipy import signal

import pnp_sv as ps
from pnp_sv.calibration import fit_beads
from tests.calibration.stacks import blob, distance, recorded, scattered
from tests.helpers import gaussian

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.calibration.CoverageWarning")

SHAPE = 100, 100
PLACES = scattered((1, *SHAPE), (4, 4), (0, 0))[:, 1:]
RADIUS = np.hypot(*(np.indices((41, 41)) - 20))


def slide(places, width=1.3, seed=0):
    return recorded(sum(3e4 * blob(SHAPE, place, (width, width)) for place in places), seed)


def centres(physics, place):
    """Each channel's centroid, from the middle of its box."""
    psfs = physics.psf_at(*place).numpy()
    steps = np.indices(psfs.shape[1:]).reshape(len(place), -1).T - np.array(psfs.shape[1:]) // 2
    return psfs.reshape(len(psfs), -1) @ steps


def verdicts_at(table, place, radius=3):
    near = np.hypot(*(np.array([table["row"], table["col"]]).T - place).T) < radius
    return set(np.array(table["verdict"])[near])


@pytest.mark.parametrize("psf", [gaussian(41, 1.4), (1 + (RADIUS / 3) ** 2) ** -2.5])
def test_unresolved_stars_are_background_and_real_wings_are_not(psf):
    rng, psf = np.random.default_rng(0), psf / psf.sum()
    places = rng.normal(90, rng.choice([18, 45], (3000, 1)), (3000, 2))
    fluxes = (100 / rng.random(3000)).clip(max=4e4)
    scene = np.histogram2d(*places.T, 180, [(0, 180)] * 2, weights=fluxes)[0]
    found = ps.calibrate(rng.poisson(signal.fftconvolve(scene, psf, "valid") + 100)).psf_at(70, 70)
    found = np.pad(found.numpy(), 20 - len(found) // 2)
    assert found[RADIUS > 5].sum() == pytest.approx(psf[RADIUS > 5].sum(), abs=0.05)


def test_four_touching_beads_alone_in_a_corner_are_not_its_psf():
    clump = 10 + 2.5 * np.indices((2, 2)).reshape(2, -1).T
    distances = []
    for seed in range(5):  # The corner's PSF is extrapolated, and so follows the noise.
        calibration = fit_beads(slide([*PLACES[PLACES.sum(1) > 80], *clump], seed=seed))
        assert verdicts_at(calibration.table(), (11, 11), 6) == {"clump"}
        psf = calibration.physics.psf_at(11, 11).numpy()
        distances.append(distance(psf, gaussian(len(psf), 1.3)))
    assert np.median(distances) < 0.03


def test_channels_keep_their_shifts_unless_they_show_other_beads():
    def red(places):
        return 0.01 * (np.array(places) - 50) + (0.25, -2)

    others = scattered((1, *SHAPE), (4, 4), (0, 0), seed=1)[:, 1:]
    channels = PLACES + red(PLACES), others, (PLACES - red(PLACES))[2:]
    physics = ps.calibrate(np.stack([slide(places) for places in channels]))
    for place in [(15, 80), (85, 30)]:
        wanted = np.outer([1, 0, -1], red(place))
        np.testing.assert_allclose(centres(physics, place), wanted, atol=0.05)
    assert [entry["shift"] is None for entry in physics.report["channels"]] == [False, True, False]


def test_a_stack_keeps_its_shift_along_z():
    shape, shift = (17, 48, 48), np.array([1.2, 0, -0.6])
    places = scattered(shape, (2, 2), (7, 8))
    light = [sum(5e4 * blob(shape, place + step) for place in places) for step in (0, shift)]
    calibration = fit_beads(recorded(np.stack(light)), volume=True, sources=places[:3])
    wanted = np.outer([-0.5, 0.5], shift)
    np.testing.assert_allclose(centres(calibration.physics, (8, 24, 24)), wanted, atol=0.1)
    assert calibration.table()["verdict"].count("not given") == 2


def test_only_the_given_sources_outside_the_excluded_region_shape_the_psf():
    wanted, mask = PLACES[::3], np.indices(SHAPE)[0] > 75
    image = slide(wanted) + slide(np.delete(PLACES, np.s_[::3], 0), width=2, seed=1)
    given = [*(wanted + 1), (25, 50)]
    calibration = fit_beads(image, sources=given, exclude=mask)
    psf, table = calibration.physics.psf_at(50, 50).numpy(), calibration.table()
    assert distance(psf, gaussian(len(psf), 1.3)) < 0.05
    assert list(table) == ["picture", "channel", "row", "col", "flux", "verdict", "residual"]
    for index, place in enumerate(PLACES):
        verdict = "excluded" if place[0] > 75 else "not given" if index % 3 else "used"
        assert verdicts_at(table, place) == {verdict}
    used = np.array(table["verdict"]) == "used"
    np.testing.assert_allclose(
        np.array(table["flux"])[used], 3e4 * blob(SHAPE, (50, 50), (1.3, 1.3)).sum(), rtol=0.05
    )
    np.testing.assert_array_equal(np.isfinite(table["residual"]), used)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sources": np.ones((4, 3))}, r"give \(n, 2\) positions"),
        ({"sources": [(5, 120)]}, "outside the picture"),
        ({"sources": [(5, np.nan)]}, "NaN"),
        ({"sources": [PLACES, PLACES]}, "2 arrays of sources for 1 pictures"),
        ({"sources": [(25, 50)]}, "1 too faint, 16 not given"),
        ({"exclude": np.zeros(SHAPE)}, "boolean mask"),
        ({"exclude": np.zeros((5, 5), bool)}, "mask of 100×100"),
        ({"exclude": np.ones(SHAPE, bool)}, "True everywhere"),
        ({"target": "lines"}, "give 'points'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ps.calibrate(slide(PLACES), **settings)
