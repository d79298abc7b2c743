"""The operator from a chequerboard or slanted edges."""
