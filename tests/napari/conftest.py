import os
import time

import pytest


@pytest.fixture(scope="session")
def application():
    """Skips without Qt's system libraries, unless PNP_SV_TEST_WINDOWS insists on them."""
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    try:
        from PySide6.QtWidgets import QApplication
    except ImportError as error:
        if os.environ.get("PNP_SV_TEST_WINDOWS"):
            raise
        pytest.skip(f"Qt does not load: {error}")
    return QApplication.instance() or QApplication([])


@pytest.fixture
def viewer(application, tmp_path, monkeypatch):
    from napari.components import ViewerModel
    from npe2 import PluginManager

    PluginManager.instance().discover()
    monkeypatch.chdir(tmp_path)
    return ViewerModel()


@pytest.fixture
def widget(viewer):
    from pnp_sv.napari.widget import Deblur

    return Deblur(viewer)


@pytest.fixture
def press(application, widget):
    """Fills in the form, clicks a button and waits for the work to end."""

    def click(button, route=None, **fields):
        if route:
            widget.form.route.setCurrentText(route)
            assert widget.form.route.currentText() == route
        for name, value in fields.items():
            field = widget.form.fields[name]
            (field.setChecked if isinstance(value, bool) else field.setText)(value)
        getattr(widget, button).click()
        while widget.worker is not None:
            application.processEvents()
            time.sleep(0.005)
        return widget.message.text()

    return click
