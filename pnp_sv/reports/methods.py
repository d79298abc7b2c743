"""What was done to an image, in words, from the record in its history."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from pnp_sv.evaluation.metrics import spot_shapes
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.checks import format_shape
from pnp_sv.sensor.stages import STAGES

Record = Mapping[str, Any]

_SOLVERS = {
    "DPIR": 'DPIR (Zhang et al., "Plug-and-Play Image Restoration with Deep Denoiser Prior")',
    "HQSplitting": "half-quadratic splitting",
    "RED": "regularisation by denoising",
    "FISTA": "FISTA",
    "RichardsonLucy": "the Richardson-Lucy algorithm",
    "Wiener": "a Wiener filter",
    "ShiVaNet": "a network that was trained for this blur",
}
_BUNDLED = {"unrolled", "unet"}
_OUTSIDE = {
    "open": "Light from outside the frame was estimated too",
    "zero": "The scene was taken to be dark outside the frame",
    "reflect": "The scene was taken to be mirrored outside the frame",
    "circular": "The scene was taken to repeat outside the frame",
}
_NOISE_FROM = {
    "image": "estimated from the data",
    "file": "taken from the file's errors",
    "user": "given",
}


def decisions(settings: Record) -> Iterator[tuple[str, str]]:
    """The labelled values of one channel."""
    ended = "" if settings["converged"] else ", without converging"
    yield "Prior", settings.get("denoiser") or settings.get("network") or "none"
    yield "Iterations", f"{settings['iterations']}{ended}"
    yield "Strength", f"{settings['strength']:g}"
    yield "Resolution, FWHM in pixels", _each_axis(settings["resolution"])
    yield "Solved on bins of", _each_axis(settings["downsampling"])
    yield "Noise", _noise(settings["noise"])
    yield "A typical pixel's noise", f"{settings['typical_noise']:.3g}"
    yield "Its correlation between neighbours", _each_axis(settings["noise_correlation"], ".2f")
    yield "Its correlation between colours", f"{settings['colour_correlation']:.2f}"
    yield "Stripes, rms", f"{np.hypot.reduce([0, *settings['stripes']]):.3g}"
    yield "The residual over the noise, rms", f"{settings['residual']:.2f}"
    yield "The measurement's share of the result", f"{settings['shrinkage']:.0%}"
    yield "Offset", f"{settings['offset']:.4g}"
    level = settings["saturation"]
    yield "Clipped at", "no level" if level is None else f"{level:g}"
    yield "The operator's error, rms", f"{settings['operator_error']:.3g}"
    yield "Light fitted as points", f"{settings['light_in_points']:.4g}"
    yield "Pixels left out", _left_out(settings) or "none, beyond any mask"
    yield "Stages", ", ".join(settings["stages"]) or "none"


def methods(record: Record, physics: BlurOperator, uncertainty: bool) -> str:
    """A paragraph for a paper."""
    return " ".join(f"{sentence}." for sentence in _sentences(record, physics, uncertainty))


def _sentences(record: Record, physics: BlurOperator, uncertainty: bool) -> Iterator[str]:
    channels, frames = record["channels"], record.get("fused", [record])
    what = "Images" if len(frames) == 1 else f"{len(frames)} aligned frames of each scene"
    space = "three dimensions" if record.get("volumes") else "two dimensions"
    yield f"{what} were deconvolved in {space} with pnp-sv {version('pnp-sv')}, by {_how(record)}"
    yield f"The blur was {'; and '.join(dict.fromkeys(map(_blur, frames)))}"
    yield _psfs(physics) + " in the first frame" * (len(frames) > 1)
    yield _OUTSIDE[physics.boundary]
    noises = "; ".join(dict.fromkeys(_noise(own["noise"]) for own in channels))
    yield f"The noise was {_NOISE_FROM[record['noise_from']]} ({noises})"
    if record["linearized"]:
        yield "Values were restored in linear light, and encoded again"
    if record.get("background"):
        yield f"A background of {record['background']:g} was taken off"
    if all(own["textbook"] for own in channels):
        yield "The algorithm ran as published, with an exact blur and white noise"
    if any("NaN" in own["left_out"] for own in channels):
        yield "Missing pixels were left out"
    acted = {stage for own in channels for stage in own["stages"]}
    yield from (sentence for stage, sentence in STAGES.items() if stage in acted)
    if any(any(own["resolution"]) for own in channels):
        widths = " and ".join(dict.fromkeys(_each_axis(own["resolution"]) for own in channels))
        yield f"The result is shown at a resolution (Gaussian FWHM) of {widths} pixels"
    if uncertainty:
        yield "Standard deviations came from a bootstrap that was calibrated by simulation"


def _how(record: Record) -> str:
    first, counts = record["channels"][0], [own["iterations"] for own in record["channels"]]
    span = " to ".join(map(str, sorted({min(counts), max(counts)})))
    parts = [_SOLVERS.get(record["solver"]) or record["solver"]]
    parts.append(f"in {span} iteration" + "s" * (span != "1"))
    if prior := first.get("denoiser"):
        parts.append(f"with {'the bundled network' if prior in _BUNDLED else prior} as the prior")
    if first["strength"] != 1:
        parts.append(f"at a strength of {first['strength']:g}")
    return ", ".join(parts)


def _blur(record: Record) -> str:
    if scope := record.get("microscope"):
        kind = "confocal" if np.any(scope.get("pinhole")) else "wide-field"
        text = f"computed for a {kind} microscope of NA {scope['na']:g}"
    elif lens := record.get("lens"):
        f_number = (lens[0] if isinstance(lens, list) else lens)["f_number"]
        text = f"computed for an f/{f_number:g} lens from its Seidel coefficients"
    elif "fwhm" in record:
        text = "taken to be Gaussian"
    elif record.get("psf") == "auto":
        text = "estimated from the image itself"
    else:
        text = f"read from the file {record['psf']}" if "psf" in record else "given"
    return text + ", and refined from the image" * record.get("refined", False)


def _psfs(physics: BlurOperator) -> str:
    size = f"The point spread functions had {format_shape(physics.psf_shape)}"
    if len(physics.shape) == 3:
        return f"{size} voxels"
    widths = spot_shapes(physics.psf_grid((3, 3)).flatten(0, 2).detach().cpu().numpy())[0]
    ends = dict.fromkeys(f"{width:.1f}" for width in (widths.min(), widths.max()))
    return f"{size} pixels, and a FWHM of about {' to '.join(ends)} pixels"


def _noise(noise: Any) -> str:
    if not isinstance(noise, Mapping):
        return f"Gaussian, with a standard deviation of {noise:.3g}"
    terms = "a gain of {gain:.3g}, and a floor of {read_noise:.3g} at a level of {offset:.4g}"
    return f"Poisson-Gaussian, with {terms.format_map(noise)}"


def _each_axis(values: Sequence[float], form: str = "g") -> str:
    return " × ".join(format(value, form) for value in values)


def _left_out(settings: Record) -> str:
    return ", ".join(f"{count} {cause}" for cause, count in settings["left_out"].items())
