"""The dock widget: a form, the command that it stands for, and the work in the background."""

import threading
from concurrent.futures import CancelledError
from functools import partial
from typing import TYPE_CHECKING, Any

import napari
from napari.layers import Image, Layer, Shapes
from qtpy import QtWidgets as qt
from qtpy.QtCore import Qt, QThreadPool, Signal
from superqt.utils import create_worker

from pnp_sv.io.lazy import Box
from pnp_sv.napari import layers
from pnp_sv.napari.form import Form
from pnp_sv.napari.graphics import load_triton
from pnp_sv.napari.requests import LayerInput, Request
from pnp_sv.napari.view import preview_region

if TYPE_CHECKING:
    from pnp_sv.pipeline.runners.in_memory import CachedBlur, Restoration

_IN_VIEW = "The middle of the view"


class Deblur(qt.QWidget):
    """Restores a layer, or previews a region of it, in a worker thread."""

    #: The worker's thread sends the title of its step, and the fraction of that which is done.
    advanced = Signal(str, float)

    def __init__(self, napari_viewer: "napari.Viewer") -> None:
        super().__init__()
        load_triton()
        self.viewer = napari_viewer
        #: The work in progress, if there is any.
        self.worker: Any = None
        self._cancelled = threading.Event()
        self._preview_layers: list[Layer] = []
        self._menu_layers: dict[Any, list[Any]] = {}  # Each menu's layers, in its order.
        self._blur: CachedBlur | None = None

        self.form = Form()
        self.preview = qt.QPushButton("Preview")
        self.restore = qt.QPushButton("Restore")
        self.cancel = qt.QPushButton("Cancel")
        self.bar = qt.QProgressBar()
        self.message = qt.QLabel()
        self.command = qt.QPlainTextEdit()
        self._lay_out()
        self._connect_signals()
        self._list_layers()

    def request(self) -> Request:
        """The present state of the form and of the layers that it names."""
        form = self.form
        choice = form.blur_choice
        blurred = _layer_input(self._chosen_layer(form.image))
        blur_layer = _layer_input(self._chosen_layer(form.source)) if choice.takes_layer else None
        return Request(blurred, form.texts(), form.flags(), blur_layer, choice.target)

    def _lay_out(self) -> None:
        self.message.setTextFormat(Qt.TextFormat.PlainText)  # A message may quote any user's text.
        self.message.setWordWrap(True)
        self.command.setReadOnly(True)
        self.command.setMaximumHeight(110)
        buttons = qt.QHBoxLayout()
        for button in self.preview, self.restore, self.cancel:
            buttons.addWidget(button)
        column = qt.QVBoxLayout(self)
        column.addWidget(self.form)
        column.addLayout(buttons)
        for widget in self.bar, self.message, qt.QLabel("The same in a shell:"), self.command:
            column.addWidget(widget)
        column.addStretch()

    def _connect_signals(self) -> None:
        self.preview.clicked.connect(lambda: self._start(preview=True))
        self.restore.clicked.connect(lambda: self._start(preview=False))
        self.cancel.clicked.connect(self._cancelled.set)
        self.destroyed.connect(self._cancelled.set)
        qt.QApplication.instance().aboutToQuit.connect(self._cancel_and_wait)
        self.advanced.connect(self._show_progress)
        self.form.changed.connect(self._refresh)
        events = self.viewer.layers.events
        for event in events.inserted, events.removed, events.renamed:
            event.connect(self._list_layers)

    def _chosen_layer(self, menu: Any) -> Any:
        return self._menu_layers[menu][menu.currentIndex()]

    def _list_layers(self) -> None:
        images = [layer for layer in self.viewer.layers if isinstance(layer, Image)]
        shapes = [layer for layer in self.viewer.layers if isinstance(layer, Shapes)]
        self._fill_menu(self.form.image, images)
        self._fill_menu(self.form.source, images)
        self._fill_menu(self.form.region, [None, *shapes])
        self._refresh()

    def _fill_menu(self, menu: Any, offered: list[Any]) -> None:
        """List layers in a menu, and keep its choice if it can. None stands for the view."""
        chosen = self._chosen_layer(menu) if menu.count() else None
        self._menu_layers[menu] = offered
        menu.blockSignals(True)
        menu.clear()
        menu.addItems([_IN_VIEW if layer is None else layer.name for layer in offered])
        menu.setCurrentIndex(offered.index(chosen) if chosen in offered else 0)
        menu.blockSignals(False)

    def _refresh(self) -> None:
        has_image = self.form.image.count() > 0
        idle = self.worker is None
        self.command.setPlainText(self.request().commands() if has_image else "")
        self.preview.setEnabled(has_image and idle)
        self.restore.setEnabled(has_image and idle)
        self.cancel.setEnabled(not idle)
        self.bar.setVisible(not idle)

    def _start(self, preview: bool) -> None:
        layer = self._chosen_layer(self.form.image)
        blur_layer = self._chosen_layer(self.form.source)
        shapes = self._chosen_layer(self.form.region)
        try:
            self.form.check()
            region = preview_region(self.viewer, layer, shapes) if preview else None
        except ValueError as error:
            self._show_error(error)
            return
        self._cancelled.clear()
        self._show_progress("Starting", 0)
        self.message.clear()
        handlers = {
            "returned": partial(self._show_result, layer, blur_layer, preview),
            "errored": self._show_error,
            "finished": self._finish,
        }
        work = partial(self._work, self.request(), region)
        self.worker = create_worker(work, _connect=handlers)
        self._refresh()

    def _work(self, request: Request, region: Box | None) -> "Restoration":
        """Run the request. This is called in the worker's thread, and may not touch a widget."""
        return request.job().run(self._report_progress, region, self._blur)

    def _report_progress(self, title: str, fraction: float) -> None:
        """Pass the worker's progress to the main thread, or end its work if it was cancelled."""
        if self._cancelled.is_set():
            raise CancelledError("Cancelled.")
        self.advanced.emit(title, fraction)

    def _show_progress(self, title: str, fraction: float) -> None:
        self.bar.setFormat(f"{title}: %p%")
        self.bar.setValue(round(100 * fraction))

    def _show_result(
        self, layer: Any, blur_layer: Any, preview: bool, restoration: "Restoration"
    ) -> None:
        blur = restoration.blur
        if blur.source_table and blur is not self._blur:
            self._add_layer(layers.sources_layer(blur.source_table, blur_layer))
        self._blur = blur
        for old in self._preview_layers:
            if old in self.viewer.layers:
                self.viewer.layers.remove(old)
        suffix = "preview" if preview else "restored"
        results = layers.result_layers(
            restoration.result, layer, self.viewer.layers, suffix, restoration.corner
        )
        added = [self._add_layer(result) for result in results]
        self._preview_layers = added if preview else []
        self.message.setText("\n".join(restoration.notes) or "Done.")

    def _add_layer(self, data: layers.LayerData) -> Layer:
        return self.viewer.add_layer(Layer.create(*data))

    def _show_error(self, error: BaseException) -> None:
        self.message.setText(str(error) or repr(error))

    def _cancel_and_wait(self) -> None:
        self._cancelled.set()
        QThreadPool.globalInstance().waitForDone()

    def _finish(self) -> None:
        self.worker = None
        self._refresh()


def _layer_input(layer: Any) -> LayerInput:
    return LayerInput(layers.image_of(layer), layers.file_of(layer), layers.field_texts_of(layer))
