"""The emulators follow a table into arrays that were made on a GPU."""

import gc

import numpy as np
import pytest

import tilec
import tilec.language as tl


@tilec.jit
def add_listed(table, x):
    i = tl.arange(0, 4)
    listed = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.int32))
    tl.store(listed + i, tl.load(listed + i) + tl.load(x + 4 + i))


@pytest.mark.parametrize("emulator", ["interp", "sim"])
@pytest.mark.parametrize("device", ["fake_gpu", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_table_names_arrays_on_the_gpu(request, monkeypatch, emulator, device):
    gc.collect()  # Arrays of an earlier stand-in GPU must not be among the live ones.
    if device == "fake_gpu":
        request.getfixturevalue(device)
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    x, y = tilec.to_device(np.arange(8, dtype=np.int32)), tilec.to_device(np.ones(4, np.int32))
    table = tilec.to_device(np.array([x.address, y.address]))
    monkeypatch.setenv("TILEC_BACKEND", emulator)
    add_listed[(2,)](table, x)
    assert np.asarray(x).tolist() == [4, 6, 8, 10, 4, 5, 6, 7] and np.asarray(y).tolist() == [5, 6, 7, 8]
