"""Real measurements against an independent truth, such as SIM, STED or a space telescope.

Usage: python benchmarks/real_pairs.py DATA [SECTION ...]

DATA/pairs holds one NPZ file for each case, with these entries:

    y          The measurement.
    truth      The sharper picture, on the pixels of y within the window.
    about      JSON with that "window", as a start and a stop for each axis, and the "optics" of a
               microscope, as the arguments of `Microscope`.
    psfs       In place of the optics, measured PSFs, with their "positions". A case with neither
               has its blur estimated from y.
    view       Optionally, the blur that the truth has itself. Results are seen through it.
"""

import json
import logging
import sys
import warnings
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from measuring import timed
from scipy import ndimage
from skimage import restoration

import pnp_sv as ps
from pnp_sv.sensor.stages import STAGES

ITERATIONS = 2, 5, 10, 20, 50, 100
BALANCES = np.logspace(-5, 3, 33)
BAND_EDGES = 0.5 * 2 ** (np.arange(-15, 1) / 3)  # In cycles a pixel.


@dataclass
class Pair:
    name: str
    y: np.ndarray
    truth: np.ndarray
    window: tuple[slice, ...]
    view: np.ndarray | None
    physics: ps.ShiftVaryingBlur

    @classmethod
    def read(cls, path):
        with np.load(path) as file:
            y, about = file["y"], json.loads(file["about"].item())
            if "optics" in about:
                physics = ps.ShiftVaryingBlur.from_lens(ps.Microscope(**about["optics"]), y.shape)
            elif "psfs" in file:
                physics = ps.ShiftVaryingBlur(file["psfs"], y.shape, positions=file["positions"])
            else:
                physics = ps.estimate_blur(y)
            window = tuple(slice(start, stop) for start, stop in about["window"])
            return cls(path.stem, y, file["truth"].astype(float), window, file.get("view"), physics)

    def psnr(self, image, restored=True):
        """Two instruments differ in gain and offset, so those are fitted by least squares."""
        seen = self.as_truth_is_seen(image) if restored else image[self.window]
        correlation = np.corrcoef(seen.ravel(), self.truth.ravel())[0, 1]
        return 10 * np.log10(np.ptp(self.truth) ** 2 / (self.truth.var() * (1 - correlation**2)))

    def as_truth_is_seen(self, image):
        image = np.asarray(image, float)
        if self.view is not None:
            image = ndimage.convolve(image, self.view.astype(float), mode="mirror")
        return image[self.window]


def pairs(data):
    return map(Pair.read, sorted((data / "pairs").glob("*.npz")))


def tuned_scikit_image(pair):
    """The best PSNR of its Richardson-Lucy and of its Wiener filter.

    The truth picks the iterations, the balance and the PSF's box, as no user could.
    """
    middle = (np.array([pair.y.shape]) - 1) / 2
    whole = pair.physics.psfs_at(middle)[0, 0].double().numpy().clip(0)
    boxes = {tuple(np.minimum(whole.shape, np.array(pair.y.shape) // k | 1)) for k in (2, 4)}
    boxes |= {whole.shape} if np.less(whole.shape, pair.y.shape).all() else set()
    scores = []
    for box in boxes:
        psf = whole[centred(box, whole.shape)] / whole[centred(box, whole.shape)].sum()
        y = np.pad(pair.y.astype(float), [(n // 2, n // 2) for n in box], "reflect")
        y, frame = (y - min(y.min(), 0)) / np.ptp(y) + 1e-6, centred(pair.y.shape, y.shape)
        lucy = (restoration.richardson_lucy(y, psf, n, clip=False) for n in ITERATIONS)
        wiener = (restoration.wiener(y, psf, balance, clip=False) for balance in BALANCES)
        scores.append([max(pair.psnr(x[frame]) for x in results) for results in (lucy, wiener)])
    return np.max(scores, 0)


def centred(box, shape):
    return tuple(slice((n - k) // 2, (n + k) // 2) for k, n in zip(box, shape, strict=True))


def leads(data):
    print("| Case | Input | Tuned RL | Tuned Wiener | RichardsonLucy | DPIR | Lead | Seconds |")
    found = []
    for pair in pairs(data):
        peers = tuned_scikit_image(pair)
        lucy = pair.psnr(ps.RichardsonLucy(pair.physics).reconstruct(pair.y))
        x, seconds = timed(ps.DPIR(pair.physics).reconstruct, pair.y)
        scores = pair.psnr(pair.y, restored=False), *peers, lucy, pair.psnr(x)
        found.append(scores[-1] - max(peers))
        cells = " | ".join(f"{score:.2f}" for score in scores)
        print(f"| {pair.name} | {cells} | {found[-1]:+.2f} | {seconds:.1f} |", flush=True)
    print(f"DPIR's lead: {summary(found)}")


def stages(data):
    """What each stage gains, and what the stated resolution does."""
    variants = {name: {"skip": name} for name in STAGES} | {"resolution": {"resolution": 0}}
    gains = {name: [] for name in variants}
    for pair in pairs(data):
        result = ps.DPIR(pair.physics).solve(pair.y)
        for name, settings in variants.items():
            if name in (*result.settings["stages"], "resolution"):
                without = ps.DPIR(pair.physics, **settings).reconstruct(pair.y)
                gains[name].append(pair.psnr(result.image) - pair.psnr(without))
    for name, found in gains.items():
        print(f"{name}: {summary(found) if found else 'it acted in no case'}")


def bands(data):
    """Whether the detail in each third of an octave is true, on the pairs with a STED truth."""
    for pair in pairs(data):
        if not pair.name.startswith("sted"):
            continue
        x = pair.as_truth_is_seen(ps.DPIR(pair.physics).reconstruct(pair.y))
        x = np.polyval(np.polyfit(x.ravel(), pair.truth.ravel(), 1), x)
        taper = np.outer(*map(np.hanning, x.shape))
        ours, true = (np.fft.fft2(taper * (image - image.mean())) for image in (x, pair.truth))
        frequency = np.hypot(*np.meshgrid(*map(np.fft.fftfreq, x.shape), indexing="ij"))
        found = []
        for low, high in pairwise(BAND_EDGES):
            first, second = (
                spectrum[(low <= frequency) & (frequency < high)] for spectrum in (ours, true)
            )
            norms = np.linalg.norm(first), np.linalg.norm(second)
            if norms[0] > norms[1] / 3:
                found.append((np.vdot(first, second).real / np.prod(norms), 2 / (low + high)))
        correlation, period = min(found)
        print(
            f"{pair.name}: {len(found)} bands have over a third of the truth's amplitude; the "
            f"least correlation is {correlation:+.2f}, at a period of {period:.1f} pixels"
        )


def coverage(data):
    """The share of the errors that lie within two stated standard deviations.

    The truth is blurred to the result's resolution, and brought to its units by least squares. Its
    own noise and faults count as the result's errors.
    """
    shares = []
    for pair in pairs(data):
        result = ps.DPIR(pair.physics).solve(pair.y, uncertainty=True)
        x = pair.as_truth_is_seen(result.image)
        truth = ndimage.gaussian_filter(pair.truth, np.divide(result.settings["resolution"], 2.355))
        gain, offset = np.polyfit(x.ravel(), truth.ravel(), 1)
        covered = abs(x - (truth - offset) / gain) < 2 * result.uncertainty[pair.window]
        slope = ndimage.gaussian_gradient_magnitude(truth, 1)
        regions = ..., slope <= np.median(slope), slope > np.quantile(slope, 0.9)
        shares.append([100 * covered[region].mean() for region in regions])
        print("{}: all {:.0f}%, flat {:.0f}%, edges {:.0f}%".format(pair.name, *shares[-1]))
    print("median: all {:.0f}%, flat {:.0f}%, edges {:.0f}%".format(*np.median(shares, 0)))


def summary(gains):
    ends = f"from {min(gains):+.2f} to {max(gains):+.2f} dB in {len(gains)} cases"
    return f"mean {np.mean(gains):+.2f}, median {np.median(gains):+.2f}, {ends}"


SECTIONS = {section.__name__: section for section in (leads, stages, bands, coverage)}

if __name__ == "__main__":
    logging.getLogger("pnp_sv").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", UserWarning)
    for name in sys.argv[2:] or SECTIONS:
        SECTIONS[name](Path(sys.argv[1]))
