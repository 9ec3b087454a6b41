import pytest


@pytest.fixture(params=["interp", "sim"])
def emulator(request, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", request.param)
    return request.param
