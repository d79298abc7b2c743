"""The fields of the widget. Each is an option of the command, and has that option's help."""

from collections.abc import Callable
from typing import Any, NamedTuple

from qtpy import QtWidgets as qt
from qtpy.QtCore import Signal

from pnp_sv.cli import command


class Route(NamedTuple):
    """``options`` are those of `deblur`. With a ``target``, a layer is calibrated from first.

    If the first option is ``needed``, the command would take another route without it.
    """

    options: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    needed: bool = False
    takes_layer: bool = False
    target: str | None = None


_OF_A_STACK = "positions", "grid", "psf_axes", "centre_psf"
ROUTES = {
    "The microscope": Route(("na", "wavelength", "immersion", "sample", "pinhole", "depth")),
    "PSFs or an operator in a file": Route(("psf", *_OF_A_STACK, "offset", "binning"), needed=True),
    "PSFs in a layer": Route(_OF_A_STACK, takes_layer=True),
    "Beads or stars in a layer": Route(takes_layer=True, target="points"),
    "A chart in a layer": Route(takes_layer=True, target="edges"),
    "A lens": Route(("f_number", "seidel", "wavelength"), needed=True),
    "A Gaussian": Route(("fwhm",), needed=True),
    "From the image itself": Route(fixed=("--psf=auto",)),
}
_ALWAYS = (
    *("refine", "planes", "axes", "voxel_size"),
    *("solver", "strength", "resolution", "uncertainty"),
)
_FILES = "psf", "positions"


class Form(qt.QWidget):
    """``fields`` holds the widget of each option, by the name of its parameter."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.image, self.route, self.source, self.region = (qt.QComboBox() for _ in range(4))
        self.route.addItems(list(ROUTES))
        self.rows = qt.QFormLayout(self)
        self.rows.setContentsMargins(0, 0, 0, 0)
        for label, box in ("Image", self.image), ("Blur", self.route), ("Layer", self.source):
            self.rows.addRow(label, box)
            box.currentIndexChanged.connect(self._update)
        self._options = {own.name: own for own in command("deblur").params}
        names = dict.fromkeys([*(n for route in ROUTES.values() for n in route.options), *_ALWAYS])
        self.fields = {name: self._field(self._options[name]) for name in names}
        self.rows.addRow("Preview on", self.region)
        self._update()

    @property
    def chosen(self) -> Route:
        return ROUTES[self.route.currentText()]

    def check(self) -> None:
        if self.chosen.needed and not self.fields[name := self.chosen.options[0]].text().strip():
            raise ValueError(f"Fill in {name.replace('_', '-')} first.")

    def arguments(self) -> list[str]:
        """The options that are filled in, as they would be typed."""
        words = list(self.chosen.fixed)
        for name in *self.chosen.options, *_ALWAYS:
            field, flag = self.fields[name], self._options[name].opts[0]
            if isinstance(field, qt.QCheckBox):
                words += [flag] * field.isChecked()
            elif text := field.text().strip():
                words.append(f"{flag}={text}")
        return words

    def _field(self, option: Any) -> Any:
        field: Any = qt.QCheckBox() if option.is_flag else qt.QLineEdit()
        (field.toggled if option.is_flag else field.textChanged).connect(self._update)
        if not option.is_flag:
            shown = option.metavar if option.default is None else str(option.default)
            field.setPlaceholderText(shown or "")
        if option.name in _FILES:
            icon = self.style().standardIcon(qt.QStyle.StandardPixmap.SP_DirOpenIcon)
            action = field.addAction(icon, qt.QLineEdit.ActionPosition.TrailingPosition)
            action.triggered.connect(self._browsing(field))
        field.setToolTip(option.help)
        self.rows.addRow(option.opts[0].lstrip("-"), field)
        return field

    def _browsing(self, field: Any) -> Callable[[], None]:
        return lambda: field.setText(qt.QFileDialog.getOpenFileName(self)[0] or field.text())

    def _update(self) -> None:
        shown = {
            field: name in self.chosen.options + _ALWAYS for name, field in self.fields.items()
        }
        for field, visible in (shown | {self.source: self.chosen.takes_layer}).items():
            field.setVisible(visible)
            self.rows.labelForField(field).setVisible(visible)
        self.changed.emit()
