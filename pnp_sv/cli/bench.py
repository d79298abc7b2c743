"""The command that runs a benchmark suite."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say
from pnp_sv.cli.options import option


def bench(
    suite: Annotated[
        str,
        o.argument(
            "A TOML file, or solvers, volumes, learned, recipes, capacity, thesis or priors."
        ),
    ],
    output: Annotated[Path | None, o.output("A folder. By default results/SUITE.")] = None,
    images: Annotated[
        list[Path] | None, option("Your own sharp test images or stacks, or a folder of them.")
    ] = None,
    training_images: Annotated[
        list[Path] | None, option("Other images, to learn operators and networks from.")
    ] = None,
    quick: Annotated[bool, option("A tiny version, to see that it runs.", "--quick")] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Compare solvers, and learned operators with true ones. Run it again to resume."""
    from pnp_sv.evaluation.suite_file import read_suite
    from pnp_sv.pipeline.bench import bench
    from pnp_sv.reports.tables import as_markdown

    chosen = read_suite(suite)
    if images:
        chosen = replace(chosen, images=images)
    if training_images:
        chosen = replace(chosen, training_images=training_images)
    name = Path(suite).stem
    if quick:
        chosen = chosen.quick()
        name += "-quick"
    folder = output or Path("results", name)
    with progress_bar(chosen.name) as progress:
        results = bench(chosen, folder, overwrite=overwrite, progress=progress)
    for line in as_markdown(results).splitlines():
        say(line)
    say(f"{len(results.cases)} cases, {results.reused} of them from an earlier run")
    say(f"wrote {folder / 'report.html'}, results.csv and results.md")
