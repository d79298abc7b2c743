"""A suite's files in, its reports out."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from pnp_sv.evaluation.harness import run_suite
from pnp_sv.evaluation.results import Results
from pnp_sv.evaluation.suite import Entry, Suite
from pnp_sv.io import find_images, read_image
from pnp_sv.io.files import read_planes
from pnp_sv.pipeline.outputs import Guard
from pnp_sv.reports.suite import OUTPUTS, write_reports


def bench(
    suite: Suite,
    folder: Path,
    *,
    overwrite: bool = False,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Results:
    """Run what is not yet done in ``folder``, and write the reports there."""
    entries = *suite.true, *suite.assumed, *suite.methods
    inputs = [value for e in entries for value in e.settings.values() if isinstance(value, Path)]
    inputs += find_images([*suite.images, *suite.training_images], recursive=True)
    # The reports are made again from the kept cases, so any earlier run's may be replaced.
    with Guard(inputs, overwrite=overwrite).writing(*(folder / n for n in OUTPUTS), job="bench"):
        results = _run(suite, folder, progress)
        write_reports(results, folder)
    return results


def _run(suite: Suite, folder: Path, progress: Callable[[float], object]) -> Results:
    true, assumed = list(map(_with_psfs, suite.true)), list(map(_with_psfs, suite.assumed))
    suite = replace(suite, true=true, assumed=assumed)
    if suite.planes and suite.training_images:
        raise ValueError("got training images, but a suite with planes trains nothing")
    read = _read_volumes if suite.planes else read_planes
    images, training = (
        _unit_images(read(map(os.path.realpath, sources)))
        for sources in (suite.images, suite.training_images)
    )
    if shared := sorted(images.keys() & training.keys()):
        raise ValueError(f"{shared[0]} is both a test and a training image; keep the two apart")
    if len({Path(name).name for name in images}) == len(images):
        images = {Path(name).name: image for name, image in images.items()}
    return run_suite(suite, folder, images, training, progress)


def _with_psfs(entry: Entry) -> Entry:
    if "psfs" not in entry.settings:
        return entry
    image = read_image(entry.settings["psfs"])
    psfs = np.concatenate([image.light(i) * image.measured(i) for i in image.indices()])
    return replace(entry, settings=entry.settings | {"psfs": psfs})


def _read_volumes(sources: Iterable[str]) -> dict[str, np.ndarray]:
    """Each channel and time point of these stacks, as ``(1 or 3, D, H, W)``, by name."""
    volumes = {}
    for path in find_images(sources, recursive=True):
        image = read_image(path)
        if not image.depth_axis or image.metadata.mosaic:
            raise ValueError(
                f"{path} is not a Z stack of sharp images, as a suite with planes needs"
            )
        image = image.as_volumes()
        for index in image.indices():
            volumes[f"{path}{list(index) or ''}"] = np.asarray(image.plane(index)[: image.colours])
    return volumes


def _unit_images(planes: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Bytes are divided by 255, and anything else that exceeds 1 by its peak."""
    images = {}
    for name, plane in planes.items():
        if not np.isfinite(plane).all():
            raise ValueError(
                f"{name} has NaN or infinite pixels, so it cannot serve as a sharp image"
            )
        peak = 255 if plane.dtype == np.uint8 else max(float(plane.max()), 1)
        images[name] = plane.astype(np.float32) / peak
    return images
