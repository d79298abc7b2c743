"""Sources and their PSF field, fitted in turn."""

from itertools import compress

import numpy as np

from pnp_sv.calibration.inputs import MAX_PSF_SIZE
from pnp_sv.calibration.points.clumps import misfitting, suspect
from pnp_sv.calibration.points.ground import FILTER
from pnp_sv.calibration.points.measurements import Stamps
from pnp_sv.calibration.points.scene import Field, Scene
from pnp_sv.calibration.points.sources import Plane, Source, Verdict, extent, side_for
from pnp_sv.calibration.points.volume_field import VolumeField
from pnp_sv.calibration.smooth_field import SmoothField
from pnp_sv.calibration.stamps import crop_centre, enclosing_box, energy, gaussian_blur, per_stamp
from pnp_sv.physics.boundary import Shape

_ROUNDS = 7
# Sources with these verdicts are judged anew in each round.
_CANDIDATES = Verdict.USED, Verdict.CLUMP, Verdict.CROWDED
# A 3-D source is placed and judged by its core: a box of this many times its FWHM.
_CORE = 4
# A source is crowded if what lies around it makes its flux uncertain by this share.
_PRECISION = 0.1
# Two equal sources overlap by this much when they are 1.2 FWHM apart. How any closer ones share
# their light is more the model's doing than the picture's.
_OVERLAP = 0.15


def measure(
    planes: list[Plane], sources: list[Source], box: Shape | None
) -> tuple[Field, Stamps, list[Source]]:
    """The field, the stamps that it was fitted to, and every source with its final verdict.

    Without a ``box``, that of a plane follows the field. A volume's stamps are cut to their cores.
    """
    shape, follow = planes[0].pixels.shape, box is None
    volume = len(shape) == 3
    reach = 0.0 if volume else _first_reach(sources, shape)
    box = box or _box(reach, shape)
    core = _core(sources, box) if volume else box
    scenes = [Scene(p, [s for s in sources if s.plane == i], box) for i, p in enumerate(planes)]
    scenes = [scene for scene in scenes if scene.sources]
    field: Field
    for step in range(_ROUNDS):
        everyone = [source for scene in scenes for source in scene.sources]
        for source in everyone:
            # What stood out at first may prove to be the light of its neighbours.
            if source.verdict in _CANDIDATES and source.flux < 2 * planes[source.plane].deviation:
                source.verdict = Verdict.FAINT
        candidates = [source.verdict in _CANDIDATES for source in everyone]
        chosen = list(compress(everyone, candidates))
        used = np.array([source.verdict == Verdict.USED for source in chosen])
        if not used.any():
            raise ValueError("found sources, but none of them looks like the image of a point")
        flux = np.array([source.flux for source in chosen])
        images = np.concatenate([scene.stamps() for scene in scenes])[candidates]
        if volume:
            seen = np.concatenate([scene.cut(scene.plane.sites, box) for scene in scenes])
            _fill_unseen(images, seen[candidates], flux * used)
        whole, judged = images[used], _stamps(planes, chosen, crop_centre(images, core).copy())
        stamps = judged[used]
        if volume:
            if step == _ROUNDS - 1:
                _remove_strays(whole, stamps)
            field = VolumeField(stamps, whole, shape)
            if step == 1:  # The first box has room for a wide-field cone, which may not be there.
                box = tuple(
                    np.maximum(core, enclosing_box(field.mean.clip(0), 0.999, 0.99)).tolist()
                )
                field = VolumeField(stamps, crop_centre(whole, box).copy(), shape)
        else:
            field = SmoothField(stamps.places, whole * stamps.support(), stamps.weights, shape)
        if step == _ROUNDS - 1:
            break

        expected = crop_centre(field(judged.places), core)
        expected[used] = field.held_out
        verdicts = _verdicts(judged, expected, flux, used)
        if step > 2:  # Companions have been sought by now.
            overlaps = np.concatenate([scene.overlaps(core) for scene in scenes])[candidates]
            verdicts[overlaps > _OVERLAP] = Verdict.CLUMP
        misfits = energy(gaussian_blur(judged.images - expected, 1))
        for source, verdict, misfit in zip(chosen, verdicts, misfits, strict=True):
            source.verdict, source.misfit = Verdict(verdict), misfit
        if not volume and step < 4:
            reach = _wide([extent(psf)[1] for psf in gaussian_blur(field(stamps.places), FILTER)])
            box = core = _box(reach, shape) if follow else box
        for scene in scenes:
            if step in (2, 4):  # Sources with no light of their own are dropped.
                lit = [source for source in scene.sources if source.flux > 0 or source.given]
                scene.sources = lit + scene.revealed() if step == 2 else lit
            scene.plane.reach = reach
            scene.fit(field, box, core)
    for scene in scenes:
        for source, own, overlap in zip(
            scene.sources, scene.own, scene.overlaps(core), strict=True
        ):
            source.flux = float(own.sum())  # Until now it only scaled a stamp.
            if source.verdict == Verdict.FAINT and overlap > _OVERLAP:
                source.verdict = Verdict.CLUMP  # A companion into which a clump was split.
    return field, stamps, everyone


def _verdicts(
    stamps: Stamps, expected: np.ndarray, flux: np.ndarray, used: np.ndarray
) -> np.ndarray:
    verdicts = np.full(len(flux), Verdict.USED, object)
    verdicts[misfitting(stamps, expected, flux, used)] = Verdict.CLUMP
    verdicts[stamps.doubt - stamps.variance > _PRECISION**2 * energy(expected)] = Verdict.CROWDED
    return verdicts


def _first_reach(sources: list[Source], shape: Shape) -> float:
    """The PSFs' reach. `suspect` sources count as clumps, until a field explains them."""
    found = [source for source in sources if source.verdict == Verdict.USED]
    for source in compress(found, suspect(found, shape)):
        source.verdict = Verdict.CLUMP
    return _wide([source.reach for source in found if source.verdict == Verdict.USED])


def _wide(reaches: list[float]) -> float:
    """The reach of the widest PSFs, short of any that are not to be believed."""
    usual, wide = np.quantile(reaches, [0.5, 0.9])
    return float(min(wide, 2.5 * usual))


def _box(reach: float, shape: Shape) -> Shape:
    return (min(side_for(reach), MAX_PSF_SIZE, (min(shape) - 2) | 1),) * 2


def _stamps(planes: list[Plane], sources: list[Source], images: np.ndarray) -> Stamps:
    """The noise is that of a source's core, which in a plane is at about a quarter of the peak."""
    levels = images.mean((1, 2, 3)).clip(0) if images.ndim == 4 else images.max((1, 2)) / 4
    own, flux = [planes[s.plane] for s in sources], np.array([s.flux for s in sources])
    photons = np.array([plane.gain for plane in own]) * flux * np.median(levels)
    noises = [(p.deviation, p.noise_at(s.place)) for p, s in zip(own, sources, strict=True)]
    variances = (np.square(noises).T + photons) / flux**2
    places, misfits = np.array([s.place for s in sources]), np.array([s.misfit for s in sources])
    return Stamps(places, images, variances[0], variances[1], misfits)


def _fill_unseen(stamps: np.ndarray, seen: np.ndarray, flux: np.ndarray) -> None:
    """Where a stamp reaches beyond its stack, give it the mean of those that do not."""
    weights = (flux / flux.max()).astype(stamps.dtype) ** 2
    total, count = (np.einsum("n,n...->...", weights, a) for a in (stamps * seen, seen))
    np.copyto(stamps, total / count.clip(1e-30), where=~seen)


def _remove_strays(stamps: np.ndarray, cores: Stamps) -> None:
    """Take out light that one bead alone has around it, such as dust, or all would inherit it."""
    if len(stamps) < 3:
        return
    excess = gaussian_blur(stamps, 1.5)
    excess -= np.median(excess, 0)
    # Six times the median deviation is 4 σ, and fainter beads are noisier.
    noise = np.sqrt(cores.variance / np.median(cores.variance)).clip(1)
    excess -= 6 * np.median(abs(excess), 0) * per_stamp(noise, excess)
    crop_centre(excess, cores.images.shape[1:])[:] = 0
    stamps -= excess.clip(0)


def _core(sources: list[Source], box: Shape) -> Shape:
    widths = np.median([source.widths for source in sources if source.verdict == Verdict.USED], 0)
    return tuple(np.minimum(2 * np.ceil(_CORE / 2 * widths).astype(int) + 1, box).tolist())
