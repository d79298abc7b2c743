"""An operator from sharp and blurred images of the same scenes."""
