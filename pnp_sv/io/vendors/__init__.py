"""Instruments' own formats, each through its maintained reader. They are read, and not written."""
