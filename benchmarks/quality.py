"""The quality figures in the docs. Usage: python benchmarks/quality.py DATA [SECTION ...]

DATA is a folder with test/set12, test/set3c, test/Levin09.mat, weights/ffdnet_*.pth and real/.
"""

import io
import sys
import time
import warnings
from functools import cache, partial
from itertools import product
from pathlib import Path

import h5py
import numpy as np
import PIL.Image
import skimage
import torch
from scipy import ndimage
from scipy.io import loadmat
from skimage.registration import phase_cross_correlation

import pnp_sv as ps
from pnp_sv.calibration import fit_beads, simulate_beads
from pnp_sv.calibration.lens_fit import FITTED_COEFFICIENTS
from pnp_sv.calibration.pictures import repair_hot_pixels, screen
from pnp_sv.calibration.points.planes import search_plane
from pnp_sv.denoisers.registry import TRAINING_FREE
from pnp_sv.evaluation import problem, psnr
from pnp_sv.evaluation.metrics import spot_shapes
from pnp_sv.registry import SOLVERS
from pnp_sv.sensor import simulate


def images(folder):
    return [ps.read_image(path).planes / 255 for path in ps.io.find_images([folder])]


def quarter(data, noise=None):
    case = problem("quarter-f5")
    scenes = images(data / "test/set12")[7:]
    return case.physics, [case.measure(s[0], seed=i, noise=noise) for i, s in enumerate(scenes)]


def score(restore, pairs):
    return np.mean([psnr(restore(y), x) for x, y in pairs])


def denoiser(data):
    for folder, channels, file in [("set12", 1, "gray"), ("set3c", 3, "color")]:
        clean = [torch.tensor(x).float()[None] for x in images(data / "test" / folder)]
        ffdnet = ps.get_denoiser("ffdnet", channels, weights=data / f"weights/ffdnet_{file}.pth")
        for name, denoise in [("default", ps.get_denoiser(channels=channels)), ("ffdnet", ffdnet)]:
            for sigma in np.array([5, 25, 50]) / 255:
                torch.manual_seed(0)
                scores = [psnr(denoise(x + sigma * torch.randn_like(x), sigma), x) for x in clean]
                print(f"{folder} {name} sigma {255 * sigma:.0f}: {np.mean(scores):.2f}")


def priors(data):
    """The priors that need no training, beside the best Gaussian filter for each image."""
    torch.manual_seed(0)
    clean = [torch.tensor(x).float()[None] for x in images(data / "test/set12")]
    pairs = [(x, x + 25 / 255 * torch.randn_like(x)) for x in clean]
    widths = np.arange(0.6, 1.6, 0.05)
    best = [
        max(psnr(ndimage.gaussian_filter(y, w, axes=(2, 3)), x) for w in widths) for x, y in pairs
    ]
    print(f"Gaussian filter: {np.mean(best):.2f}")
    for name in sorted(TRAINING_FREE.keys() - {"bm3d"}):
        print(f"{name}: {score(partial(ps.get_denoiser(name), sigma=25 / 255), pairs):.2f}")


def solvers(data):
    physics, pairs = quarter(data)
    print(f"input: {score(lambda y: y, pairs):.2f}")
    for name, solver in SOLVERS.items():
        started = time.perf_counter()
        result = score(solver(physics).reconstruct, pairs)
        print(f"{name}: {result:.2f}, {(time.perf_counter() - started) / len(pairs):.1f} s")
    published = ps.DPIR(physics, noise=0.01, textbook=True)
    print(f"dpir, textbook: {score(published.reconstruct, pairs):.2f}")


def passes(data):
    """DPIR's PSNR against its number of iterations, on quarter-f5 and on the published case.

    That case is Leaves under Levin's 27×27 kernel, with a circular boundary and noise of 7.65/255.
    """
    physics, pairs = quarter(data)
    with h5py.File(data / "test/Levin09.mat") as file:
        kernels = [np.array(file[reference]).T for reference in np.ravel(file["kernels"])]
    kernel, leaves = (
        max(kernels, key=len),
        ps.read_image(data / "test/set3c/leaves.png").planes / 255,
    )
    noise = 7.65 / 255
    shaken = ndimage.convolve(leaves, kernel[None], mode="wrap")
    shaken += np.random.default_rng(0).normal(0, noise, leaves.shape)
    shake = ps.ShiftVaryingBlur(kernel, leaves.shape[1:], boundary="circular", pedestal=0)
    for count in 1, 2, 3, 4, 5, 8, 12, 20:
        default = ps.DPIR(physics, iterations=count).reconstruct
        textbook = ps.DPIR(physics, iterations=count, noise=0.01, textbook=True).reconstruct
        published = ps.DPIR(shake, iterations=count, noise=noise, textbook=True).reconstruct(shaken)
        print(
            f"{count}: {score(default, pairs):.2f}, textbook {score(textbook, pairs):.2f}, "
            f"Leaves {psnr(published.clip(0, 1), leaves):.2f}"
        )


def shivanet(data):
    """The committed network beside DPIR, on thesis-f5."""
    case, scenes = ps.evaluation.problem("thesis-f5"), images(data / "test/set12")[:7]
    weights = Path(__file__).parent / "checkpoints/shivanet-thesis-f5.safetensors"
    methods = ps.ShiVaNet(case.physics, weights), ps.DPIR(case.physics)
    for noise in 1e-4, 0.001, 0.01, 0.03:
        pairs = [case.measure(x, seed=i, noise=noise) for i, x in enumerate(scenes)]
        scores = (f"{type(m).__name__} {score(m.reconstruct, pairs):.2f}" for m in methods)
        print(f"{noise}: input {score(lambda y: y, pairs):.2f}, {', '.join(scores)}")
        published = ps.DPIR(case.physics, noise=noise, textbook=True)
        print(f"  DPIR, textbook: {score(published.reconstruct, pairs):.2f}")


def corners(data, noise):
    """To save time, the top left 200×200 of three scenes. It spans most of the field's range."""
    physics, pairs = quarter(data, noise)
    return physics.cropped((0, 0), (200, 200)), [
        (x[:200, :200], y[:200, :200]) for x, y in pairs[::2]
    ]


def strength(data):
    for noise in (0.002, 0.01, 0.05):
        physics, (_, pair, _) = corners(data, noise)
        pairs = [pair]
        for name, solver in SOLVERS.items():
            sweep = {
                s: score(solver(physics, strength=s).reconstruct, pairs) for s in (0.7, 1, 1.4)
            }
            while (best := max(sweep, key=sweep.get)) in (min(sweep), max(sweep)):
                further = round(best * (1.4 if best == max(sweep) else 0.7), 2)
                sweep[further] = score(solver(physics, strength=further).reconstruct, pairs)
            print(f"{noise} {name}: {sweep[1]:.2f}, {sweep[best] - sweep[1]:.2f} below {best}")


def photons(data):
    physics, clean = corners(data, 0)
    rng = np.random.default_rng(0)
    sensor = ps.PoissonGaussian(1 / 50)
    pairs = [(x, rng.poisson(50 * y.clip(0)) / 50) for x, y in clean]
    print(f"estimated: {score(ps.DPIR(physics).reconstruct, pairs):.2f}")
    print(f"Poisson: {score(ps.DPIR(physics, noise=sensor).reconstruct, pairs):.2f}")
    for k in (0.8, 0.9, 1, 1.1):
        result = score(
            lambda y, k=k: ps.DPIR(physics, noise=k * (y.mean() / 50) ** 0.5).reconstruct(y), pairs
        )
        print(f"Gaussian at {k} times the rms noise: {result:.2f}")
    best = []
    for x, y in pairs:
        steps = []
        ps.RichardsonLucy(physics, iterations=80, accelerate=False).solve(y, callback=steps.append)
        best.append(max(psnr(step.estimate()[0], x) for step in steps))
    print(f"Richardson-Lucy at its best iteration: {np.mean(best):.2f}")


def hard(data):
    physics, pairs = corners(data, 0.01)
    rng = np.random.default_rng(0)
    spots = rng.random((200, 200))

    def jpeg(y):
        file = io.BytesIO()
        PIL.Image.fromarray(np.uint8(np.round(255 * y.clip(0, 1)))).save(file, "JPEG", quality=75)
        return np.asarray(PIL.Image.open(file)) / 255

    def widened(factor):
        psfs = [
            ndimage.affine_transform(k, [1 / factor] * 2, 20 - 20 / factor)
            for k in physics.kernels[:, 0].numpy()
        ]
        return ps.ShiftVaryingBlur(
            np.clip(psfs, 0, None), physics.shape, positions=physics.positions
        )

    restore, before = ps.DPIR(physics).reconstruct, score(lambda y: y, pairs)
    cases = {
        "clean": restore,
        "JPEG 75": lambda y: restore(jpeg(y)),
        "1% NaN": lambda y: restore(np.where(spots < 0.01, np.nan, y)),
        "0.1% hot": lambda y: restore(np.where(spots < 0.001, 5, y)),
        "offset 20": lambda y: restore(y + 20.0) - 20,
        "PSF 10% wide": ps.DPIR(widened(1.1)).reconstruct,
        "PSF 10% narrow": ps.DPIR(widened(0.9)).reconstruct,
    }
    for name, function in cases.items():
        print(f"{name}: gains {score(function, pairs) - before:.2f}")


def shake(data):
    """Real captures with measured kernels. Each result is aligned with its sharp image."""
    scores, inner = {"input": [], "DPIR": []}, np.s_[20:-20, 20:-20]
    for file in map(loadmat, sorted((data / "real/shake").glob("*.mat"))):
        x, y = file["x"][inner], file["y"]
        restored = ps.DPIR(ps.ShiftVaryingBlur(file["f"][::-1, ::-1], y.shape)).reconstruct(y)
        for values, image in zip(scores.values(), (y, restored), strict=True):
            shift, *_ = phase_cross_correlation(
                x, image[inner], upsample_factor=8, normalization=None
            )
            values.append(psnr(ndimage.shift(image.clip(0, 1), shift, mode="nearest")[inner], x))
    print({name: round(float(np.mean(values)), 2) for name, values in scores.items()})


def beads(data):
    lens, shape = ps.SeidelLens.zemax_f5().scaled(0.25), (472, 472)
    true = ps.ShiftVaryingBlur.from_lens(lens, shape, grid=(17, 17), psf_size=41, centred=True)
    case = ps.evaluation.problems.ReferenceProblem(true, 0.01)
    pairs = [case.measure(s[0], seed=i) for i, s in enumerate(images(data / "test/set12")[7::4])]
    places = np.random.default_rng(1).uniform(0, 471, (130, 2))
    slides = {"130 beads": None, "a quadrant empty": places[(places > 236).sum(1) < 2]}
    print(f"true: {score(ps.DPIR(true).reconstruct, pairs):.2f}")
    for name, where in slides.items():
        physics = ps.calibrate(simulate_beads(lens, shape, places=where, seed=1))
        print(f"{name}: {score(ps.DPIR(physics).reconstruct, pairs):.2f}")
    found = ps.calibrate(simulate_beads(lens, shape, 30, seed=1), lens=ps.SeidelLens()).report[
        "channels"
    ][0]
    print(
        "Seidel errors:",
        {name: round(found[name] - getattr(lens, name), 3) for name in FITTED_COEFFICIENTS},
    )


def mosaic(data):
    """The joint solve with nothing set, against demosaicing and then DPIR at its best.

    That DPIR is told the noise, and gets the best strength for each image. Needs the package
    colour-demosaicing.
    """
    import colour_demosaicing as peers

    scenes = images(data / "test/set3c") + [
        getattr(skimage.data, name)().transpose(2, 0, 1) / 255
        for name in ("astronaut", "chelsea", "coffee", "rocket")
    ]
    shape, point = (160, 160), np.pad([[1.0]], 8)
    spot = partial(ndimage.gaussian_filter, point)
    blurs = {f"Gaussian {s}": ps.ShiftVaryingBlur(spot(s), shape) for s in (0.6, 1, 2)}
    blurs["per channel"] = ps.ShiftVaryingBlur(
        np.array([[[spot(1.6), spot(0.9), spot(1.3)]]]), shape
    )
    lens = ps.SeidelLens.zemax_f5().scaled(0.25)
    blurs["lens"] = ps.ShiftVaryingBlur.from_lens(lens, shape, psf_size=41)
    noises = {s: ps.PoissonGaussian(0, s) for s in (0.003, 0.01, 0.03)}
    noises["2000 photons"] = ps.PoissonGaussian(1 / 2000)

    def at_its_best(blur, noise, image, x):
        @cache
        def at(k):
            return psnr(ps.DPIR(blur, noise=noise, strength=1.25**k).reconstruct(image), x)

        k = max((1, 4, 8, 12), key=at)
        while (best := max((k, k - 1, k + 1), key=at)) != k:
            k = best
        return at(k)

    for (name, blur), (level, noise) in product(blurs.items(), noises.items()):
        rng, rows = np.random.default_rng(0), []
        for scene in scenes:
            (top, left), side = (
                (np.array(scene.shape[1:]) - blur.margin.scene) // 2,
                blur.margin.scene[0],
            )
            middle = torch.tensor(scene[None, :, top : top + side, left : left + side])
            x, full = (part[0].numpy() for part in simulate(blur, middle, noise, rng))
            y = peers.mosaicing_CFA_Bayer(full.transpose(1, 2, 0), "RGGB")
            # Mirrored about its last pixels, the frame keeps its pattern up to the border.
            malvar = peers.demosaicing_CFA_Bayer_Malvar2004(np.pad(y, 8, "reflect"))[8:-8, 8:-8]
            filled = malvar, peers.demosaicing_CFA_Bayer_Menon2007(y)
            staged = [at_its_best(blur, noise, image.transpose(2, 0, 1), x) for image in filled]
            joint = psnr(ps.DPIR(ps.Mosaic(blur, "RGGB")).reconstruct(y), x)
            # The same noise for each area, but with every colour at every pixel.
            thirds = ps.PoissonGaussian(3 * noise.gain, 3**0.5 * noise.read_noise)
            _, full = simulate(blur, middle, thirds, rng)
            rows.append([*staged, joint, psnr(ps.DPIR(blur).reconstruct(full[0].numpy()), x)])
        means = zip(("Malvar", "Menon", "joint", "no mosaic"), np.mean(rows, 0), strict=True)
        print(f"{name}, {level}:", ", ".join(f"{n} {v:.2f}" for n, v in means))


def cut_out(image, places, half):
    return np.stack(
        [image[r - half : r + half + 1, c - half : c + half + 1] for r, c in places]
    ).astype(float)


def fibre(data):
    foci, authors = (
        ps.read_image(data / f"real/fibre/Illumination{n}.tif").data
        for n in ("", "_Mode50_Iter50_Lambda2")
    )
    calibration = fit_beads(foci)
    places = calibration.channels[0].stamps.places.round().astype(int)
    outer = places[np.hypot(*(places - 180).T) > 140]
    results = {
        "before": foci,
        "authors": authors,
        "DPIR": ps.DPIR(calibration.physics).reconstruct(foci),
        "rl": ps.RichardsonLucy(calibration.physics).reconstruct(foci),
        "rl, resolution 5": ps.RichardsonLucy(calibration.physics, resolution=5).reconstruct(foci),
    }
    for name, image in results.items():
        width, ellipticity = np.median(spot_shapes(cut_out(image, outer, 13)), 1)
        print(f"{name}, {len(outer)} foci: FWHM {width:.1f}, ellipticity {ellipticity:.2f}")


def stars(data):
    *known, y = (ps.read_image(path).data for path in ps.io.find_images([data / "real/stars"]))
    x = ps.DPIR(ps.calibrate(known)).reconstruct(y)
    (channel,) = repair_hot_pixels(screen(y.astype(float)[None]))
    plane, sources = search_plane(channel, 0)
    used = sorted((s for s in sources if s.verdict == "used"), key=lambda s: -s.flux)
    places = [
        p
        for p in (s.place.round().astype(int) for s in used)
        if p.min() > 12 and (p + 13 < y.shape).all()
    ]
    radius, fluxes = np.hypot(*(np.indices((23, 23)) - 11)), []
    for name, image in {"before": y, "after": x}.items():
        spots = cut_out(image, places[:20], 11)
        spots -= spots[:, (radius > 8) & (radius < 11.5)].mean(1)[:, None, None]
        fluxes.append(spots[:, radius <= 6].sum(1))
        print(
            f"{name}: FWHM {np.median(spot_shapes(spots)[0]):.2f}, "
            f"lowest {spots.min() / plane.noise_std:.1f} sigma"
        )
    ratios = fluxes[1] / fluxes[0]
    print(
        f"flux: total {fluxes[1].sum() / fluxes[0].sum():.3f}, median {np.median(ratios):.3f}, "
        f"spread {ratios.std():.3f}"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ps.physics.PSFWarning)
    simulated = denoiser, priors, solvers, passes, shivanet, strength, photons, hard, mosaic, beads
    sections = {f.__name__: f for f in (*simulated, shake, fibre, stars)}
    for name in sys.argv[2:] or sections:
        print(f"== {name}")
        sections[name](Path(sys.argv[1]))
