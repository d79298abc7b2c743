"""Choosing one array or scene of a file that holds several, by the name after ``::``."""

from collections.abc import Sequence

_MAX_NAMES_IN_MESSAGE = 20


class SeveralArraysError(ValueError):
    """A file holds several images, which are listed in ``names``, and the path chooses none."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


def choose_array(names: Sequence[str], wanted: str | None) -> str:
    """Return ``wanted`` if it is among ``names``, or the only name if none is wanted."""
    if not names:
        raise ValueError("it holds no image")
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    listed = ", ".join(names[:_MAX_NAMES_IN_MESSAGE])
    if len(names) > _MAX_NAMES_IN_MESSAGE:
        listed += ", …"
    advice = f"add one of these to the path after '::' ({listed})"
    if wanted is None:
        raise SeveralArraysError(f"several arrays could be meant; {advice}", names)
    raise ValueError(f"it has no array {wanted!r}; {advice}")


def choose_scene(names: Sequence[str | None], wanted: str | None) -> int:
    """Return the index of the ``wanted`` scene.

    A scene can be asked for by its number from 0, or by its name if all have different names.
    """
    numbers = [str(index) for index in range(len(names))]
    distinct_names = [name for name in dict.fromkeys(names) if name]
    wanted_by_number = wanted in numbers and wanted not in distinct_names
    keys = distinct_names if len(distinct_names) == len(names) and not wanted_by_number else numbers
    return keys.index(choose_array(keys, wanted))
