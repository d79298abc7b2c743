"""The kinds of `Problem` that a measurement gives: an image, a colour mosaic and a volume."""
