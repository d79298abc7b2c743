"""Several frames of one scene, solved as one problem."""
