"""The napari plugin. Its form spells out a command, and the command's own code does the work."""
