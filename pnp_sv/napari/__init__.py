"""The napari plugin. Its form builds the same job as the command, and shows that command."""
