"""Learn an operator from sharp and blurred images of the same scenes.

`learn` is the entry point, and `image_pairs` holds the data. The default method is `structured`:
it solves for PSFs on a grid (`grid_fit`, with `least_squares`, `whitening` and `shrinkage`), and
compresses those into a few terms (`low_rank`). The alternative is `adam`.
"""
