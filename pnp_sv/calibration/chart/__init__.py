"""An operator from a chequerboard or slanted edges.

`fit` is the entry point. `picture` and `edges` trace the chart's `outline`, and `tiles` chooses
the parts of the picture to fit. `samples` compares those with the chart under a `field` of PSFs,
which `equations` and `posterior` then improve. `psfs` turns the field into an operator's PSFs.
"""
