"""Restoration in blocks that fit in memory, in this process or on a Dask cluster."""
