"""An operator from pictures of beads, pinholes or stars.

`fit` is the entry point. For each channel, `planes` or `stacks` finds the sources, `selection`
applies the user's choices, and `photometry` fits the sources and a field of PSFs in turn. `channel`
turns that field into the final PSFs, and `channel_shifts` registers the channels.
"""
