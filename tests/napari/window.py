"""Restores a.tif in a napari window by mouse and keyboard, and saves what the canvas then shows."""

import time

import napari
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication

viewer = napari.Viewer()
viewer.open("a.tif", plugin="pnp-sv")
_, widget = viewer.window.add_plugin_dock_widget("pnp-sv", "Deblur")
widget.form.route.setCurrentText("A Gaussian")
QTest.keyClicks(widget.form.fields["fwhm"], "3.06")
QTest.mouseClick(widget.restore, Qt.MouseButton.LeftButton)
while widget.worker is not None:
    QApplication.processEvents()
    time.sleep(0.01)
assert widget.message.text() == "Done.", widget.message.text()
viewer.export_figure("shown.png", flash=False)
viewer.close()
