"""Running a benchmark suite: reading its files, and writing its reports."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from pnp_sv.evaluation.harness import run_suite
from pnp_sv.evaluation.results import Results
from pnp_sv.evaluation.suite import Entry, Suite
from pnp_sv.io import find_images, read_image
from pnp_sv.io.reading import read_planes
from pnp_sv.pipeline.outputs import Guard
from pnp_sv.reports.suite import OUTPUTS, write_reports


def bench(
    suite: Suite,
    folder: Path,
    *,
    overwrite: bool = False,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Results:
    """Run the suite's cases that are not yet done in ``folder``, and write the reports there."""
    reports = [folder / name for name in OUTPUTS]
    # The reports are always made anew from the cases, so every run has the same identity, and may
    # replace those of any earlier one.
    with Guard(_input_files(suite), overwrite=overwrite).writing(*reports, identity="bench"):
        results = _run(suite, folder, progress)
        write_reports(results, folder)
    return results


def _input_files(suite: Suite) -> list[Path]:
    files = []
    for entry in *suite.true, *suite.assumed, *suite.methods:
        files += [setting for setting in entry.settings.values() if isinstance(setting, Path)]
    return files + find_images([*suite.images, *suite.training_images], recursive=True)


def _run(suite: Suite, folder: Path, progress: Callable[[float], object]) -> Results:
    suite = replace(
        suite,
        true=[_with_psfs_read(entry) for entry in suite.true],
        assumed=[_with_psfs_read(entry) for entry in suite.assumed],
    )
    if suite.planes and suite.training_images:
        raise ValueError("got training images, but a suite with planes trains nothing")
    # Images are named by their real paths, so that no link can hide one that is in both sets.
    read = _read_volumes if suite.planes else read_planes
    test = _scaled_to_unit_range(read(map(os.path.realpath, suite.images)))
    training = _scaled_to_unit_range(read(map(os.path.realpath, suite.training_images)))
    if in_both := sorted(test.keys() & training.keys()):
        raise ValueError(f"{in_both[0]} is both a test and a training image; keep the two apart")
    by_file_name = {Path(path).name: image for path, image in test.items()}
    if len(by_file_name) == len(test):  # The reports use the short names if they are unique.
        test = by_file_name
    return run_suite(suite, folder, test, training, progress)


def _with_psfs_read(entry: Entry) -> Entry:
    """The entry with an ``(n, H, W)`` array in place of the path of its PSFs, if it has one."""
    if "psfs" not in entry.settings:
        return entry
    image = read_image(entry.settings["psfs"])
    psfs = np.concatenate([image.light(i) * image.measured_mask(i) for i in image.indices()])
    return replace(entry, settings=entry.settings | {"psfs": psfs})


def _read_volumes(sources: Iterable[str]) -> dict[str, np.ndarray]:
    """Each channel and time point of these Z stacks, as ``(1 or 3, D, H, W)``, by name."""
    volumes = {}
    for path in find_images(sources, recursive=True):
        image = read_image(path)
        if not image.depth_axis or image.metadata.mosaic:
            raise ValueError(
                f"{path} is not a Z stack of sharp images, as a suite with planes needs"
            )
        image = image.as_volumes()
        for index in image.indices():
            name = f"{path}{list(index)}" if index else str(path)
            volumes[name] = np.asarray(image.plane(index)[: image.colours])
    return volumes


def _scaled_to_unit_range(images: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Divide 8-bit images by 255, and any other image that exceeds 1 by its peak."""
    scaled = {}
    for name, image in images.items():
        if not np.isfinite(image).all():
            raise ValueError(
                f"{name} has NaN or infinite pixels, so it cannot serve as a sharp image"
            )
        peak = 255 if image.dtype == np.uint8 else max(float(image.max()), 1)
        scaled[name] = image.astype(np.float32) / peak
    return scaled
