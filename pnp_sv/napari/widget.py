"""The dock widget: a form, the command that it stands for, and work in the background."""

import threading
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import napari
from napari.layers import Image, Layer, Shapes
from qtpy import QtWidgets as qt
from qtpy.QtCore import Qt, QThreadPool, Signal
from superqt.utils import create_worker

from pnp_sv.napari import layers
from pnp_sv.napari.form import Form
from pnp_sv.napari.graphics import load_triton
from pnp_sv.napari.requests import Blur, Input, Outcome, Request
from pnp_sv.napari.view import region

_IN_VIEW = "The middle of the view"


class Deblur(qt.QWidget):
    advanced = Signal(str, float)

    def __init__(self, napari_viewer: "napari.Viewer") -> None:
        super().__init__()
        load_triton()
        self.viewer, self.form = napari_viewer, Form()
        self.preview, self.restore, self.cancel = map(
            qt.QPushButton, ("Preview", "Restore", "Cancel")
        )
        self.bar, self.message, self.command = qt.QProgressBar(), qt.QLabel(), qt.QPlainTextEdit()
        self.message.setTextFormat(Qt.TextFormat.PlainText)
        self.message.setWordWrap(True)
        self.command.setReadOnly(True)
        self.command.setMaximumHeight(110)
        buttons, column = qt.QHBoxLayout(), qt.QVBoxLayout(self)
        for button in self.preview, self.restore, self.cancel:
            buttons.addWidget(button)
        column.addWidget(self.form)
        column.addLayout(buttons)
        for widget in self.bar, self.message, qt.QLabel("The same in a shell:"), self.command:
            column.addWidget(widget)
        column.addStretch()

        #: The work in progress, if there is any.
        self.worker: Any = None
        self._stop, self._previews = threading.Event(), list[Layer]()
        self._listed: dict[Any, list[Any]] = {}
        self._blur: Blur | None = None
        self.preview.clicked.connect(lambda: self._start(preview=True))
        self.restore.clicked.connect(lambda: self._start(preview=False))
        self.cancel.clicked.connect(self._stop.set)
        self.destroyed.connect(self._stop.set)
        qt.QApplication.instance().aboutToQuit.connect(self._end)
        self.advanced.connect(self._advance)
        self.form.changed.connect(self._refresh)
        for event in "inserted", "removed", "renamed":
            getattr(self.viewer.layers.events, event).connect(self._list_layers)
        self._list_layers()

    def request(self) -> Request:
        route = self.form.chosen
        source = _input(self._layer(self.form.source)) if route.takes_layer else None
        options = tuple(self.form.arguments())
        return Request(_input(self._layer(self.form.image)), options, source, route.target)

    def _layer(self, box: Any) -> Any:
        return self._listed[box][box.currentIndex()]

    def _list_layers(self) -> None:
        images = [own for own in self.viewer.layers if isinstance(own, Image)]
        shapes = [own for own in self.viewer.layers if isinstance(own, Shapes)]
        self._offer(self.form.image, images)
        self._offer(self.form.source, images)
        self._offer(self.form.region, [None, *shapes])
        self._refresh()

    def _offer(self, box: Any, listed: list[Any]) -> None:
        chosen = self._layer(box) if box.count() else None
        self._listed[box] = listed
        box.blockSignals(True)
        box.clear()
        box.addItems([_IN_VIEW if own is None else own.name for own in listed])
        box.setCurrentIndex(listed.index(chosen) if chosen in listed else 0)
        box.blockSignals(False)

    def _refresh(self) -> None:
        ready, idle = bool(self.form.image.count()), self.worker is None
        self.command.setPlainText(self.request().commands() if ready else "")
        self.preview.setEnabled(ready and idle)
        self.restore.setEnabled(ready and idle)
        self.cancel.setEnabled(not idle)
        self.bar.setVisible(not idle)

    def _start(self, preview: bool) -> None:
        form = self.form
        layer, source, shapes = map(self._layer, (form.image, form.source, form.region))
        try:
            form.check()
            box = region(self.viewer, layer, shapes) if preview else None
        except ValueError as error:
            self._fail(error)
            return
        self._stop.clear()
        self._advance("Starting", 0)
        self.message.clear()
        work = partial(self.request().run, self._progress, box, self._blur)
        show = partial(self._show, layer, source, preview)
        handlers = {"returned": show, "errored": self._fail, "finished": self._finish}
        self.worker = create_worker(work, _connect=handlers)
        self._refresh()

    def _progress(self, stage: str, share: float) -> None:
        """This alone is called in the worker's thread."""
        if self._stop.is_set():
            raise CancelledError("Cancelled.")
        self.advanced.emit(stage, share)

    def _show(self, layer: Any, source: Any, preview: bool, outcome: Outcome) -> None:
        if outcome.blur.table and outcome.blur is not self._blur:
            self._add(layers.sources(outcome.blur.table, source))
        for old in self._previews:
            if old in self.viewer.layers:
                self.viewer.layers.remove(old)
        ending = "preview" if preview else "restored"
        made = layers.results(outcome.result, layer, self.viewer.layers, ending, outcome.corner)
        added = [self._add(own) for own in made]
        self._blur, self._previews = outcome.blur, added if preview else []
        self.message.setText("\n".join(outcome.notes) or "Done.")

    def _add(self, data: layers.LayerData) -> Layer:
        return self.viewer.add_layer(Layer.create(*data))

    def _advance(self, stage: str, share: float) -> None:
        self.bar.setFormat(f"{stage}: %p%")
        self.bar.setValue(round(100 * share))

    def _fail(self, error: Any) -> None:
        self.message.setText(getattr(error, "format_message", error.__str__)() or repr(error))

    def _end(self) -> None:
        self._stop.set()
        QThreadPool.globalInstance().waitForDone()

    def _finish(self) -> None:
        self.worker = None
        self._refresh()


def _input(layer: Any) -> Input:
    return Input(layers.image_of(layer), layers.file_of(layer), layers.options_of(layer))
