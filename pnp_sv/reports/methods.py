"""What was done to an image, in words, from the record in its history."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from pnp_sv.evaluation.metrics import spot_shapes
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.checks import format_shape
from pnp_sv.sensor.stages import STAGES

#: The options of a restoration, with the settings of each part that was solved under "channels".
Record = Mapping[str, Any]

_SOLVER_NAMES = {
    "DPIR": 'DPIR (Zhang et al., "Plug-and-Play Image Restoration with Deep Denoiser Prior")',
    "HQSplitting": "half-quadratic splitting",
    "RED": "regularisation by denoising",
    "FISTA": "FISTA",
    "RichardsonLucy": "the Richardson-Lucy algorithm",
    "Wiener": "a Wiener filter",
    "ShiVaNet": "a network that was trained for this blur",
}
_BUNDLED_PRIORS = {"unrolled", "unet"}
_BOUNDARY_SENTENCES = {
    "open": "Light from outside the frame was estimated too",
    "zero": "The scene was taken to be dark outside the frame",
    "reflect": "The scene was taken to be mirrored outside the frame",
    "circular": "The scene was taken to repeat outside the frame",
}
_NOISE_SOURCES = {
    "image": "estimated from the data",
    "file": "taken from the file's errors",
    "user": "given",
}


def settings_rows(settings: Record) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each setting with which one channel was solved."""
    convergence = "" if settings["converged"] else ", without converging"
    saturation = settings["saturation"]
    left_out = ", ".join(f"{count} {cause}" for cause, count in settings["left_out"].items())
    yield "Prior", settings.get("denoiser") or settings.get("network") or "none"
    yield "Iterations", f"{settings['iterations']}{convergence}"
    yield "Strength", f"{settings['strength']:g}"
    yield "Resolution, FWHM in pixels", _per_axis(settings["resolution"])
    yield "Solved on bins of", _per_axis(settings["downsampling"])
    yield "Noise", _describe_noise(settings["noise"])
    yield "A typical pixel's noise", f"{settings['typical_noise']:.3g}"
    yield "Its correlation between neighbours", _per_axis(settings["noise_correlation"], ".2f")
    yield "Its correlation between colours", f"{settings['colour_correlation']:.2f}"
    yield "Stripes, rms", f"{np.hypot.reduce([0, *settings['stripes']]):.3g}"
    yield "The residual over the noise, rms", f"{settings['residual']:.2f}"
    yield "The measurement's share of the result", f"{settings['shrinkage']:.0%}"
    yield "Offset", f"{settings['offset']:.4g}"
    yield "Clipped at", "no level" if saturation is None else f"{saturation:g}"
    yield "PSF model error, rms", f"{settings['operator_error']:.3g}"
    yield "Light fitted as points", f"{settings['light_in_points']:.4g}"
    yield "Pixels left out", left_out or "none, beyond any mask"
    yield "Stages", ", ".join(settings["stages"]) or "none"


def methods_paragraph(record: Record, physics: BlurOperator, has_uncertainty: bool) -> str:
    """Return a paragraph for the methods section of a paper."""
    return " ".join(f"{sentence}." for sentence in _sentences(record, physics, has_uncertainty))


def format_range(values: np.ndarray, digits: int) -> str:
    """Return text such as "1.2 to 3.4", or a single number if both ends round to it."""
    return _join_distinct(" to ", (f"{end:.{digits}f}" for end in (values.min(), values.max())))


def _sentences(record: Record, physics: BlurOperator, has_uncertainty: bool) -> Iterator[str]:
    channels = record["channels"]
    frames = record.get("fused", [record])
    subject = "Images" if len(frames) == 1 else f"{len(frames)} aligned frames of each scene"
    space = "three dimensions" if record.get("volumes") else "two dimensions"
    software = f"pnp-sv {version('pnp-sv')}"
    yield f"{subject} were deconvolved in {space} with {software}, by {_describe_solver(record)}"
    yield f"The blur was {_join_distinct('; and ', map(_describe_blur, frames))}"
    yield _describe_psfs(physics) + (" in the first frame" if len(frames) > 1 else "")
    yield _BOUNDARY_SENTENCES[physics.boundary]
    noises = _join_distinct("; ", (_describe_noise(channel["noise"]) for channel in channels))
    yield f"The noise was {_NOISE_SOURCES[record['noise_from']]} ({noises})"
    if record["linearized"]:
        yield "Values were restored in linear light, and encoded again"
    if record.get("background"):
        yield f"A background of {record['background']:g} was taken off"
    if all(channel["textbook"] for channel in channels):
        yield "The algorithm ran as published, with an exact blur and white noise"
    if any("NaN" in channel["left_out"] for channel in channels):
        yield "Missing pixels were left out"
    active_stages = {stage for channel in channels for stage in channel["stages"]}
    yield from (sentence for stage, sentence in STAGES.items() if stage in active_stages)
    if any(any(channel["resolution"]) for channel in channels):
        widths = _join_distinct(" and ", (_per_axis(channel["resolution"]) for channel in channels))
        yield f"The result is shown at a resolution (Gaussian FWHM) of {widths} pixels"
    if has_uncertainty:
        yield "Standard deviations came from a bootstrap that was calibrated by simulation"


def _describe_solver(record: Record) -> str:
    first = record["channels"][0]
    iterations = format_range(np.array([one["iterations"] for one in record["channels"]]), 0)
    phrases = [
        _SOLVER_NAMES.get(record["solver"]) or record["solver"],
        "in 1 iteration" if iterations == "1" else f"in {iterations} iterations",
    ]
    if prior := first.get("denoiser"):
        name = "the bundled network" if prior in _BUNDLED_PRIORS else prior
        phrases.append(f"with {name} as the prior")
    if first["strength"] != 1:
        phrases.append(f"at a strength of {first['strength']:g}")
    return ", ".join(phrases)


def _describe_blur(record: Record) -> str:
    if microscope := record.get("microscope"):
        mode = "confocal" if np.any(microscope.get("pinhole")) else "wide-field"
        text = f"computed for a {mode} microscope of NA {microscope['na']:g}"
    elif lens := record.get("lens"):
        first_lens = lens[0] if isinstance(lens, list) else lens
        text = f"computed for an f/{first_lens['f_number']:g} lens from its Seidel coefficients"
    elif "fwhm" in record:
        text = "taken to be Gaussian"
    elif record.get("psf") == "auto":
        text = "estimated from the image itself"
    elif "psf" in record:
        text = f"read from the file {record['psf']}"
    else:
        text = "given"
    return f"{text}, and refined from the image" if record.get("refined") else text


def _describe_psfs(physics: BlurOperator) -> str:
    opening = f"The point spread functions had {format_shape(physics.psf_shape)}"
    if len(physics.shape) == 3:
        return f"{opening} voxels"
    psfs = physics.psf_grid((3, 3)).flatten(0, 2).detach().cpu().numpy()
    widths = spot_shapes(psfs)[0]
    return f"{opening} pixels, and a FWHM of about {format_range(widths, 1)} pixels"


def _describe_noise(noise: Any) -> str:
    if not isinstance(noise, Mapping):
        return f"Gaussian, with a standard deviation of {noise:.3g}"
    return (
        f"Poisson-Gaussian, with a gain of {noise['gain']:.3g}, and a floor of "
        f"{noise['read_noise']:.3g} at a level of {noise['offset']:.4g}"
    )


def _per_axis(values: Sequence[float], format_spec: str = "g") -> str:
    return " × ".join(format(value, format_spec) for value in values)


def _join_distinct(separator: str, texts: Iterable[str]) -> str:
    return separator.join(dict.fromkeys(texts))
