"""Restore every plane of an image, or every volume if the operator is 3-D."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pnp_sv.base.notes import Note, Topic, collected_notes, note
from pnp_sv.base.resources import DeviceMemoryError, memory_errors
from pnp_sv.io import Image
from pnp_sv.physics import Mosaic
from pnp_sv.physics.info import operator_info
from pnp_sv.pipeline.blocks.assembly import Assembly
from pnp_sv.pipeline.blocks.checkpoint import BlockCheckpoint
from pnp_sv.pipeline.blocks.executors import Workers
from pnp_sv.pipeline.blocks.plan import RestorationPlan
from pnp_sv.pipeline.channels import channel_of, unblurred_channels
from pnp_sv.pipeline.history import image_with_history, settings_by_channel
from pnp_sv.pipeline.image_source import ImageSource, check_fusable, view_for_operator
from pnp_sv.sensor import NoDataError
from pnp_sv.solvers import Solver
from pnp_sv.solvers.diagnosis import diagnoses
from pnp_sv.solvers.frames import Frame, per_frame
from pnp_sv.solvers.inputs import channels_per_part
from pnp_sv.solvers.results import Progress


class _Outcome(NamedTuple):
    """What running a plan gives.

    Attributes:
        maps: The assembly of the ``"image"``, and of each extra map.
        solves: The channel and the `Result.settings` of each block that had anything to solve.
        frame_notes: The notes on fused frames, which many blocks repeat.
    """

    maps: dict[str, Assembly]
    solves: list[tuple[int, dict[str, Any]]]
    frame_notes: list[Note]
    block_count: int


def deblur_image(
    image: Image | Sequence[Image],
    solver: Solver,
    *,
    weights: Any = None,
    uncertainty: bool = False,
    residual: Callable[[Image], object] | None = None,
    linearize: bool | None = None,
    memory: int | str | None = None,
    workers: Workers | None = None,
    checkpoint: Path | None = None,
    record: dict[str, Any] | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
    name: str | None = None,
) -> Image:
    """Restore each plane or, if the solver's operator is 3-D, each volume along Z.

    The planes of a channel's time or depth series share one estimate of the camera. A list of
    images of one scene, for a solver with an operator for each, is fused into one image with the
    geometry and the metadata of the first.

    Args:
        weights: Weights as for `Solver.solve`, shaped as a plane, a volume or the data, or a mask
            as an `Image`. Several images take one for all, or a list. An image's ``uncertainty``
            gives the noise, and further weights.
        uncertainty: Give the result the standard deviations of `Solver.uncertainty`.
        residual: A function that is called with the `Result.residual` of all planes, as an image
            with the axes of the first input.
        linearize: Whether the values are sRGB. By default the file says how they encode light.
        memory: A plane or volume that would take more than this is solved in blocks.
        workers: The executor that solves the blocks. By default it is this process.
        checkpoint: A folder in which finished planes and blocks are kept. A large result is read
            from there, so write it before you delete the folder.
        record: What the result's history should say besides the solver's settings.
        progress: A function that is called with the fraction of the work that is done.
        name: What notes call the image.
    """
    name = name or "the image"
    images = [image] if isinstance(image, Image) else image
    sources = _image_sources(images, solver, weights, linearize)
    first = sources[0]
    flagged = sum(source.image.flagged_count() for source in sources)
    _note_unused_pixels(first, flagged, name)

    plan = RestorationPlan.of(solver, sources, first.series(), first.channels_per_part, memory)
    wanted = {"uncertainty": uncertainty, "residual": residual is not None}
    run = partial(
        _run_plan,
        first=first,
        extra_maps=tuple(kind for kind, is_wanted in wanted.items() if is_wanted),
        workers=workers or Workers(),
        folder=None if checkpoint is None else Path(checkpoint),
        progress=progress,
    )
    outcome = _run_within_free_memory(run, plan)
    if not outcome.solves:
        raise NoDataError
    _note_outcome(outcome, name)

    settings = {"solver": type(solver).__name__, **(record or {}), "blocks": outcome.block_count}
    if first.image.depth:
        settings["volumes"] = True
    if flagged:
        settings["flagged"] = flagged
    settings["noise_from"] = _origin_of_noise(first.frame)
    settings["channels"] = settings_by_channel(outcome.solves)
    maps = outcome.maps
    if residual is not None:
        residual(Image(maps["residual"].values(), first.image.axes))
    return image_with_history(maps["image"], "deblur", settings, maps.get("uncertainty"))


def _image_sources(
    images: Sequence[Image], solver: Solver, weights: Any, linearize: bool | None
) -> list[ImageSource]:
    """Pair each image with its frame of the solver and with its weights."""
    frames = list(solver.frames)
    if len(images) != len(frames):
        raise ValueError(f"got {len(images)} images for {len(frames)} operators; give one for each")
    images = [
        view_for_operator(image, frame.physics) for image, frame in zip(images, frames, strict=True)
    ]
    check_fusable(images)
    all_weights = per_frame(weights, len(images), "weights") if solver.takes_lists else [weights]
    images[0], frames[0] = _agree_on_mosaic(images[0], frames[0])
    is_rgb = images[0].colours == 3
    part_size = channels_per_part(solver, frames[0].physics, 3) if is_rgb else 1
    return [
        ImageSource.of(images[index], frame, index, all_weights[index], part_size, linearize)
        for index, frame in enumerate(frames)
    ]


def _agree_on_mosaic(image: Image, frame: Frame) -> tuple[Image, Frame]:
    """If the operator or else the file has a colour mosaic, give its pattern to the other."""
    if isinstance(frame.physics, Mosaic):
        image = replace(image, metadata=replace(image.metadata, mosaic=frame.physics.pattern))
    elif image.metadata.mosaic:
        frame = replace(frame, physics=Mosaic(frame.physics, image.metadata.mosaic))
    return image, frame


def _run_within_free_memory(
    run: Callable[[RestorationPlan], _Outcome], plan: RestorationPlan
) -> _Outcome:
    """Run a plan, and start again with smaller blocks whenever the memory runs out.

    What is free depends on a machine's other users, so it can only be found by trying.
    """
    while True:
        try:
            with memory_errors():
                return run(plan)
        except MemoryError as error:
            # The rest lies outside this clause, whose traceback holds the failed solve's memory.
            on_gpu = isinstance(error, DeviceMemoryError)
        device, advice = ("GPU", "give --device cpu") if on_gpu else ("machine", "crop the image")
        smaller = plan.with_half_the_memory()
        if len(smaller.blocks) <= len(plan.blocks):
            raise MemoryError(f"the {device} has no memory for the smallest block; {advice}")
        plan = smaller
        note(f"the {device} ran out of memory; going on in {len(plan.blocks)} blocks")


def _run_plan(
    plan: RestorationPlan,
    *,
    first: ImageSource,
    extra_maps: tuple[str, ...],
    workers: Workers,
    folder: Path | None,
    progress: Callable[[float], object],
) -> _Outcome:
    """Have the ``workers`` solve every task, and collect the results as they come."""
    # Temporary files go beside the checkpoint, on the disk that has to hold the result anyway.
    scratch_folder = None if folder is None else folder.parent
    maps = {kind: _assembly(kind, first, plan, scratch_folder) for kind in ("image", *extra_maps)}
    # A single task leaves nothing to resume from.
    checkpoint = BlockCheckpoint.of(folder, plan.solver) if folder and plan.task_count > 1 else None
    solves = []
    finished = 0

    def on_iteration(iteration: Progress) -> None:
        progress((finished + iteration.fraction) / plan.task_count)

    # The blocks' diagnoses are dropped, since `_note_outcome` gives those of the whole image.
    with collected_notes(Topic.DIAGNOSIS), collected_notes(Topic.FRAME) as frame_notes:
        results = workers.run(plan.solver, plan.tasks(extra_maps), checkpoint, on_iteration)
        for (part, block), result in results:
            for kind, values in result.maps.items():
                maps[kind].add(part, block, values)
            if result.settings is not None:
                channel = channel_of(first.image, part.plane) * first.image.colours
                solves.append((channel + part.first_channel, result.settings))
            finished += 1
            progress(finished / plan.task_count)
    return _Outcome(maps, solves, frame_notes, len(plan.blocks))


def _assembly(
    kind: str, first: ImageSource, plan: RestorationPlan, folder: Path | None
) -> Assembly:
    """Return an empty assembly for one kind of map. Only the image is encoded by a curve."""
    image = first.image
    if kind == "residual":  # It has the sensor's pixels, so that of a mosaic is not in colour.
        image = replace(image, metadata=replace(image.metadata, mosaic=None))
    return Assembly(image, plan.blocks, first.linearize if kind == "image" else False, folder)


def _note_unused_pixels(first: ImageSource, flagged: int, name: str) -> None:
    if flagged:
        note(f"{name}: {flagged} pixels that the file flags are left out")
    # A channel without an emission wavelength was noted when its operator was made.
    transmitted = first.unchanged_channels - unblurred_channels(operator_info(first.frame.physics))
    if transmitted:
        channels = ", ".join(map(str, sorted(transmitted)))
        note(f"channel {channels} is in transmitted light, and is left as it is")


def _note_outcome(outcome: _Outcome, name: str) -> None:
    """Say once, for the whole image, what its planes and blocks have each had to say."""
    all_settings = [settings for _, settings in outcome.solves]
    for text in diagnoses(all_settings, overlapping=outcome.block_count > 1):
        note(f"{name}: {text}", Topic.DIAGNOSIS)
    for frame_note in dict.fromkeys(outcome.frame_notes):
        frame_note.log()


def _origin_of_noise(frame: Frame) -> str:
    """Say whether the noise is from the errors in the file, from the user, or from the image."""
    if frame.assumptions.reference_weight is not None:  # Only `with_stated_errors` sets it.
        return "file"
    return "user" if frame.assumptions.noise else "image"
