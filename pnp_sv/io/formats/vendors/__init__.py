"""Instruments' proprietary formats, each through a maintained library. They are only read.

A microscope's or a camera's image gets the entry ``"ome"`` in `Metadata.native`, so that its
results are written as OME-TIFF.
"""
