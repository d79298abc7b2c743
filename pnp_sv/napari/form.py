"""The widget's fields. Each has the name, the help and the default of an option of `deblur`."""

from typing import Any, NamedTuple

from qtpy import QtWidgets as qt
from qtpy.QtCore import Signal

from pnp_sv.cli import command


class BlurChoice(NamedTuple):
    """An entry of the form's "Blur" menu.

    Attributes:
        fields: The fields that are shown for it.
        required: The field without which the job would take another route to its blur.
        takes_layer: Whether the blur comes from a second layer.
        target: What that layer is calibrated from, as for `CalibrateJob`. None if it shows PSFs.
        estimates: Whether the blur is estimated from the image itself.
    """

    fields: tuple[str, ...] = ()
    required: str | None = None
    takes_layer: bool = False
    target: str | None = None
    estimates: bool = False


_PSF_STACK_FIELDS = "positions", "grid", "psf_axes", "centre_psf"
BLUR_CHOICES = {
    "The microscope": BlurChoice(("na", "wavelength", "immersion", "sample", "pinhole", "depth")),
    "PSFs or an operator in a file": BlurChoice(
        ("psf", *_PSF_STACK_FIELDS, "offset", "binning"), required="psf"
    ),
    "PSFs in a layer": BlurChoice(_PSF_STACK_FIELDS, takes_layer=True),
    "Beads or stars in a layer": BlurChoice(takes_layer=True, target="points"),
    "A chart in a layer": BlurChoice(takes_layer=True, target="edges"),
    "A lens": BlurChoice(("f_number", "seidel", "wavelength"), required="f_number"),
    "A Gaussian": BlurChoice(("fwhm",), required="fwhm"),
    "From the image itself": BlurChoice(estimates=True),
}
_COMMON_FIELDS = (
    *("refine", "planes", "axes", "voxel_size"),
    *("solver", "strength", "resolution", "uncertainty"),
)
_FILE_FIELDS = "psf", "positions"


class Form(qt.QWidget):
    """Menus for the layers and the kind of blur, and the ``fields`` by their options' names."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.image = qt.QComboBox()
        self.route = qt.QComboBox()
        self.source = qt.QComboBox()
        self.region = qt.QComboBox()
        self.route.addItems(list(BLUR_CHOICES))
        self.rows = qt.QFormLayout(self)
        self.rows.setContentsMargins(0, 0, 0, 0)
        for label, menu in ("Image", self.image), ("Blur", self.route), ("Layer", self.source):
            self.rows.addRow(label, menu)
            menu.currentIndexChanged.connect(self._update)

        options = {option.name: option for option in command("deblur").params}
        blur_fields = [name for choice in BLUR_CHOICES.values() for name in choice.fields]
        names = dict.fromkeys([*blur_fields, *_COMMON_FIELDS])
        self.fields = {name: self._add_field(options[name]) for name in names}
        self.rows.addRow("Preview on", self.region)
        self._update()

    @property
    def blur_choice(self) -> BlurChoice:
        return BLUR_CHOICES[self.route.currentText()]

    def check(self) -> None:
        """Raise a ValueError if the chosen blur's required field is empty."""
        required = self.blur_choice.required
        if required and required not in self.texts():
            raise ValueError(f"Fill in {required.replace('_', '-')} first.")

    def texts(self) -> dict[str, str]:
        """The texts of the visible fields that are filled in, by name."""
        texts = {"psf": "auto"} if self.blur_choice.estimates else {}
        for name, field in self._visible_fields().items():
            if isinstance(field, qt.QLineEdit) and field.text().strip():
                texts[name] = field.text().strip()
        return texts

    def flags(self) -> tuple[str, ...]:
        """The names of the visible boxes that are ticked."""
        return tuple(
            name
            for name, field in self._visible_fields().items()
            if isinstance(field, qt.QCheckBox) and field.isChecked()
        )

    def _visible_fields(self) -> dict[str, Any]:
        return {name: self.fields[name] for name in (*self.blur_choice.fields, *_COMMON_FIELDS)}

    def _add_field(self, option: Any) -> Any:
        """Add a row for one of the command's options, and return its widget."""
        field: Any
        if option.is_flag:
            field = qt.QCheckBox()
            field.toggled.connect(self._update)
        else:
            field = qt.QLineEdit()
            field.textChanged.connect(self._update)
            hint = option.metavar if option.default is None else str(option.default)
            field.setPlaceholderText(hint or "")
        if option.name in _FILE_FIELDS:
            self._add_file_button(field)
        field.setToolTip(option.help)
        self.rows.addRow(option.opts[0].lstrip("-"), field)
        return field

    def _add_file_button(self, field: Any) -> None:
        def browse() -> None:
            path, _ = qt.QFileDialog.getOpenFileName(self)
            if path:
                field.setText(path)

        icon = self.style().standardIcon(qt.QStyle.StandardPixmap.SP_DirOpenIcon)
        action = field.addAction(icon, qt.QLineEdit.ActionPosition.TrailingPosition)
        action.triggered.connect(browse)

    def _update(self) -> None:
        visible = self._visible_fields()
        for name, field in self.fields.items():
            self._show_row(field, name in visible)
        self._show_row(self.source, self.blur_choice.takes_layer)
        self.changed.emit()

    def _show_row(self, widget: Any, visible: bool) -> None:
        widget.setVisible(visible)
        self.rows.labelForField(widget).setVisible(visible)
