"""Restoration in overlapping blocks that fit in memory, in this process or on a Dask cluster.

A frame that fits is a single block, so every image of the pipeline passes through here:

1. `cut` divides the frame into blocks, within the budget of `memory`.
2. `survey` estimates what all the blocks must share, such as the noise.
3. `alignment` registers any further frames of the scene to the first.
4. `plan` runs these steps, and makes one of the `tasks` for each block of each plane.
5. One of the `executors` solves the tasks, and may keep their results in a `checkpoint`.
6. `assembly` fades the results into each other.

`pnp_sv.pipeline.restore` runs a plan at once, and `lazy` turns one into a Dask array.
"""
