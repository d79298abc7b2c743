"""An operator from pictures of beads, pinholes or stars."""
