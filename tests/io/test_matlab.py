import struct
import zlib

import h5py
import numpy as np
import pytest
import scipy.io

import pnp_sv as ps
from pnp_sv.pipeline import BlurSettings, OperatorSource
from tests.helpers import gaussian

PSFS = np.array(
    [[gaussian(9, 0.5 + row / 3, 0.5 + col / 12) for col in range(8)] for row in range(2)]
)


def cells(*shape, of):
    array = np.empty(shape, object)
    for at in np.ndindex(shape):
        array[at] = of(at)
    return array


def test_a_grid_of_psfs_keeps_its_rows_and_columns(tmp_path):
    scipy.io.savemat(tmp_path / "cells.mat", {"psfs": cells(2, 8, of=PSFS.__getitem__)})
    scipy.io.savemat(tmp_path / "array.mat", {"psfs": PSFS.transpose(2, 3, 0, 1)})
    with h5py.File(tmp_path / "new.mat", "w", userblock_size=512) as file:
        references = cells(
            8, 2, of=lambda at: file.create_dataset(f"#refs#/{at}", data=PSFS[at[::-1]].T).ref
        )
        file.create_dataset("psfs", data=references, dtype=h5py.ref_dtype)
    for name in "cells.mat", "array.mat", "new.mat":
        physics = OperatorSource(BlurSettings(psf=tmp_path / name)).standalone((30, 71))
        np.testing.assert_allclose(physics.psf_grid((2, 8))[:, :, 0], PSFS, atol=1e-12)
    for name in "cells.mat", "new.mat":  # MATLAB counts down the columns first.
        np.testing.assert_array_equal(
            ps.read_image(f"{tmp_path / name}::psfs{{4}}").data, PSFS[1, 1]
        )


def test_cells_of_different_sizes_must_be_chosen(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"k": cells(1, 2, of=lambda at: np.ones((3 + at[1], 3)))})
    with pytest.raises(ValueError, match=r"differ in size.*::k\{1\}"):
        ps.read_image(tmp_path / "a.mat")


def test_a_cell_that_unpacks_beyond_the_limit_is_refused_before_it_is_loaded(tmp_path, monkeypatch):
    large = cells(1, 1, of=lambda at: np.zeros((400, 400)))
    scipy.io.savemat(tmp_path / "a.mat", {"n": 1, "k": large}, do_compression=True)
    monkeypatch.setattr("pnp_sv.io.formats.matlab._MAX_CELL_BYTES", 10**6)
    monkeypatch.delattr("scipy.io.loadmat")
    with pytest.raises(ValueError, match="exceeds the limit"):
        ps.read_image(f"{tmp_path}/a.mat::k{{1}}")


def test_too_many_cells_are_named_as_the_cause(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"psfs": cells(4097, of=lambda at: np.ones((2, 2)))})
    with pytest.raises(ValueError, match="4097 cells, and the limit is 4096"):
        ps.read_image(tmp_path / "a.mat")


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("in_a_cell", [False, True])
@pytest.mark.parametrize("type_code", [0, 8, 14, 200])
def test_values_of_an_unknown_type_are_refused(tmp_path, compressed, in_a_cell, type_code):
    cell = np.empty((1, 1), object)
    cell[0, 0] = values = np.ones((3, 5))
    scipy.io.savemat(file := tmp_path / "a.mat", {"a": cell if in_a_cell else values})
    header, variable = file.read_bytes()[:128], file.read_bytes()[128:]
    tag = struct.pack("<II", 9, values.nbytes)
    assert variable.count(tag) == 1
    variable = variable.replace(tag, struct.pack("<II", type_code, values.nbytes))
    if compressed:
        packed = zlib.compress(variable)
        variable = struct.pack("<II", 15, len(packed)) + packed
    file.write_bytes(header + variable)
    with pytest.raises(ValueError, match="damaged"):
        ps.read_image(file)


def test_version_4_is_read(tmp_path):
    values = np.arange(15.0).reshape(3, 5)
    scipy.io.savemat(tmp_path / "a.mat", {"a": values}, format="4")
    np.testing.assert_array_equal(ps.read_image(tmp_path / "a.mat").data, values)
