import numpy as np
import pytest
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.calibration import CoverageWarning, fit_chart, simulate_chart
from pnp_sv.calibration.chart.edges import find_edges
from pnp_sv.calibration.chart.outline import SIDE_COORDINATES, Outline
from pnp_sv.reports import chart as report
from tests.calibration.charts import (
    binned,
    gaussian_transfer,
    pattern,
    recorded,
    through_optics,
    through_psfs,
)
from tests.helpers import photo

# In frames this small, the rim alone is a good part of the field.
pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.calibration.CoverageWarning")
FREQUENCIES = np.linspace(0, 0.4, 17)


def gaussian_mtf(width):
    return np.exp(-2 * (np.pi * width * FREQUENCIES) ** 2)


def centroids(psfs):
    steps = np.indices(psfs.shape[-2:]) - psfs.shape[-1] // 2
    return np.einsum("...ij,aij->...a", psfs, steps)


def test_an_outline_covers_each_pixel_by_its_area():
    corners = np.array([[2.3, 3.1], [11.6, 4.9], [9.2, 12.7], [1.4, 9.0]])
    ends = np.roll(corners, -1, 0)
    points = corners[:, None] + (ends - corners)[:, None] * (SIDE_COORDINATES[:, None] + 1) / 2
    outline = Outline(points, np.array([1, 2, 3, 0]), np.ones(4, bool))
    rows, cols = (np.indices((14 * 64, 11 * 64)) + 0.5) / 64 - 0.5  # The frame cuts one corner.
    inside = np.all(
        [
            (r1 - r0) * (cols - c0) > (c1 - c0) * (rows - r0)
            for (r0, c0), (r1, c1) in zip(corners, ends, strict=True)
        ],
        0,
    )
    assert outline.darkness((14, 11)) == pytest.approx(binned(inside, 64), abs=3e-3)


@pytest.mark.parametrize("kind", ["chequerboard", "squares"])
@pytest.mark.parametrize("slant", [0, 9, 45])
def test_the_edges_give_the_sharp_chart_back(kind, slant):
    sharp = binned(pattern((128, 128), kind, slant=slant))
    picture = np.float32(recorded(ndimage.gaussian_filter(sharp, 1.5)))
    edges = find_edges(picture / picture.max(), np.zeros(sharp.shape, bool))
    wrong = 1 - 0.95 * edges.outline.darkness(sharp.shape) - sharp
    assert abs(wrong[16:-16, 16:-16]).max() < 0.5
    assert np.median(edges.rises[edges.used]) == pytest.approx(2.563 * 1.5, rel=0.15)


def test_the_mtf_is_that_of_the_optics_without_the_pixel():
    light = through_optics(128, gaussian_transfer(0.8, 1.3), kind="squares", square=24)
    result = fit_chart(recorded(light))
    below, beside = result.mtf([(90, 63.5), (63.5, 90)], FREQUENCIES)[:, 0]
    # Below the centre, radial lines run down the frame and so show the blur across it.
    assert below == pytest.approx(np.array([gaussian_mtf(1.3), gaussian_mtf(0.8)]), abs=0.015)
    assert beside == pytest.approx(np.array([gaussian_mtf(0.8), gaussian_mtf(1.3)]), abs=0.015)

    # On a diagonal, lines of both kinds see the mean of the two variances.
    half = np.sqrt(np.log(2) / (0.8**2 + 1.3**2)) / np.pi
    line = next(line for line in report.summary(result) if "MTF50" in line)
    stated = line.split(", ")[-2].split()[0].split("/")
    assert np.float64(stated) == pytest.approx([half, half], rel=0.03)
    curves = next(axes for axes in report.figure(result).axes if "MTF of" in axes.get_title())
    assert np.interp(half, *curves.lines[2].get_data()) == pytest.approx(0.5, abs=0.02)


def test_a_lopsided_field_restores_as_the_true_one_does_despite_flaws():
    steps, psfs = np.indices((21, 21)) - 10, np.zeros((2, 2, 21, 21))
    for i, j in np.ndindex(2, 2):
        tail = np.array([2.5 * i - 0.5, 1 + 1.5 * j])[:, None, None]
        for share, place, width in (0.6, -0.4 * tail, 0.9), (0.4, 0.6 * tail, 1.6 + 0.4 * i):
            spot = np.exp(-np.square(steps - place).sum(0) / 2 / width**2)
            psfs[i, j] += share * spot / spot.sum()
    rng = np.random.default_rng(1)
    chart = recorded(through_psfs(binned(pattern((148, 148), square=26)), psfs))
    chart = (chart / 77).round().clip(0, 255)  # Eight bits, and the brightest white clips.
    chart.flat[rng.integers(chart.size, size=20)] = np.nan
    chart.flat[rng.integers(chart.size, size=8)] = 255
    physics = ps.calibrate(chart, target="edges")
    assert abs(centroids(physics.kernels.numpy())).max() < 0.05
    assert physics.kernels.min() >= 0

    scene = photo(148)
    y = through_psfs(scene, psfs) + rng.normal(0, 0.005, chart.shape)
    errors = [
        np.mean((ps.DPIR(operator).reconstruct(y) - scene[10:-10, 10:-10]) ** 2)
        for operator in (physics, ps.ShiftVaryingBlur(psfs, y.shape))
    ]
    assert 10 * np.log10(errors[0] / errors[1]) < 0.5
    assert 0 < physics.error < 0.005


@pytest.mark.parametrize("mosaic", [None, "RGGB"])
def test_channels_keep_their_widths_and_their_shifts(mosaic):
    widths, shifts = (1.0, 1.2, 1.5), np.array([(0.8, -0.3), (-0.2, 0), (-0.6, 0.3)])
    light = [
        gain * through_optics(64, gaussian_transfer(width, width, shift), square=20)
        for gain, width, shift in zip((0.5, 1, 0.7), widths, shifts, strict=True)
    ]
    red, green, blue = planes = recorded(np.array(light), 1e5)
    raw = green.copy()
    raw[::2, ::2], raw[1::2, 1::2] = red[::2, ::2], blue[1::2, 1::2]
    result = fit_chart(raw if mosaic else np.moveaxis(planes, 0, 2), mosaic=mosaic)
    middle = np.array([(31.5, 31.5)])
    assert centroids(result.physics.psfs_at(middle)[0].numpy()) == pytest.approx(shifts, abs=0.08)
    found = result.mtf(middle, FREQUENCIES)[0].mean(1)
    assert found == pytest.approx(np.array([gaussian_mtf(width) for width in widths]), abs=0.04)


def test_channels_may_be_further_apart_than_their_blur_is_wide():
    shifts = np.array([(2.5, 1), (0, 0), (-2.5, -1)])
    light = [through_optics(128, gaussian_transfer(0.9, 0.9, s), square=32) for s in shifts]
    psfs = fit_chart(recorded(np.array(light))).physics.psfs_at(np.array([(63.5, 63.5)]))
    assert centroids(psfs[0].numpy()) == pytest.approx(shifts, abs=0.1)


def test_excluded_parts_are_left_out_and_said_to_be_extrapolated(tmp_path):
    light = through_optics(128, gaussian_transfer(1, 1), square=24)
    light[:, 60:] = through_optics(128, gaussian_transfer(2.5, 2.5), square=24)[:, 60:]
    shares = []
    with pytest.warns(CoverageWarning, match="far from any edge"):
        result = fit_chart(
            recorded(light),
            exclude=np.indices(light.shape)[1] >= 56,
            psf_size=9,
            progress=shares.append,
        )
    assert shares == sorted(shares)
    assert shares[-1] == pytest.approx(1)
    assert result.pictures[0].places[:, 1].max() < 60
    assert abs(result.mtf((64, 100), FREQUENCIES) - gaussian_mtf(1)).max() < 0.05
    assert len(report.figure(result).axes) >= 6
    result.physics.save(tmp_path / "lens.safetensors")
    loaded = ps.load_physics(tmp_path / "lens.safetensors")
    assert (loaded.psf_shape, loaded.report) == ((9, 9), result.physics.report)


def test_stripes_need_a_second_picture_that_is_turned():
    first, second = (
        recorded(
            through_optics(64, gaussian_transfer(1.2, 1.2), kind="stripes", square=20, slant=a)
        )
        for a in (6, 96)
    )
    with pytest.raises(ValueError, match="only one direction"):
        fit_chart(first)
    found = fit_chart([first, second]).mtf((31.5, 31.5), FREQUENCIES)
    assert abs(found - gaussian_mtf(1.2)).max() < 0.03


def test_a_simulated_chart_shows_its_lens():
    lens, shape = ps.SeidelLens(defocus=0.4, coma=0.5, pixel_size=2), (96, 128)
    chart = simulate_chart(lens, shape, pattern="squares", square=24, psf_size=15)
    true = ps.ShiftVaryingBlur.from_lens(lens, shape, psf_size=15, centred=True)
    place = np.array([(40.0, 80.0)])
    found, wanted = (p.psfs_at(place) for p in (fit_chart(chart, psf_size=15).physics, true))
    assert chart.dtype == np.uint16
    assert (found - wanted).norm() < 0.1 * wanted.norm()


def small_chart():
    return recorded(through_optics(64, gaussian_transfer(1.2, 1.2), square=20))


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: np.ones((64, 64)), {}, "the picture is blank"),
        (lambda: np.full((64, 64), np.nan), {}, "blank"),
        (lambda: [small_chart(), np.zeros((64, 64))], {}, "picture 1 is blank"),
        (lambda: np.random.default_rng(0).random((64, 64)), {}, "no straight edge"),
        (lambda: ndimage.gaussian_filter(np.pad([[1.0]], 32), 3), {}, "no straight edge"),
        (lambda: small_chart().clip(0, 14000), {}, "overexposed"),
        (lambda: photo(160), {}, "give a .*chart"),
        (small_chart, {"psf_size": 8}, "odd size"),
        (small_chart, {"mosaic": "RGB"}, "square tile"),
        (small_chart, {"exclude": np.zeros((3, 3), bool)}, "boolean mask"),
    ],
)
def test_what_is_no_chart_is_refused(make, settings, message):
    with pytest.raises(ValueError, match=message):
        fit_chart(make(), **settings)
